quire_library(quire_cache absl::flat_hash_map glog::glog OpenSSL::Crypto)
