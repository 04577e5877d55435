quire_library(quire_adapters quire_adapter quire_text OpenSSL::Crypto)
