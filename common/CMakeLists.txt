quire_library(quire_common absl::status absl::statusor absl::strings absl::str_format glog::glog
  nlohmann_json::nlohmann_json Threads::Threads)
add_subdirectory(hub)
