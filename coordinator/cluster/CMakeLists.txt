quire_library(quire_cluster quire_codec absl::str_format OpenSSL::Crypto)
