quire_library(quire_http quire_api Boost::headers OpenSSL::SSL)
