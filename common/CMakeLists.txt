quire_library(quire_common absl::status absl::statusor absl::strings absl::str_format glog::glog
  nlohmann_json::nlohmann_json Threads::Threads)
quire_add_subdirectories()
