quire_library(quire_api quire_api_request quire_adapters quire_engine quire_text prometheus-cpp::core OpenSSL::Crypto)
quire_add_subdirectories()
