quire_library(quire_adapter quire_common PkgConfig::pcre2)
