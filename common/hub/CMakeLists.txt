quire_library(quire_hub quire_common CURL::libcurl OpenSSL::Crypto)
