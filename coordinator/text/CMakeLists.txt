quire_library(quire_text quire_common absl::flat_hash_map simdjson::simdjson PkgConfig::pcre2 PkgConfig::utf8proc)

file(GLOB jinja_sources CONFIGURE_DEPENDS jinja/*.cc)
target_sources(quire_text PRIVATE ${jinja_sources})
