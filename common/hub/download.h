#ifndef QUIRE_COMMON_HUB_DOWNLOAD_H_
#define QUIRE_COMMON_HUB_DOWNLOAD_H_

#include <chrono>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "common/hub/http_client.h"

namespace quire {

struct Download {
  std::string url;
  std::string path;
  int64_t size = 0;
  std::string sha256;  // In hex. Empty if unknown.
  std::string label;   // For the progress bar. Empty for none.
  // Doubles with each attempt that brings no new bytes.
  std::chrono::milliseconds retry_pause{0};
};

// Goes on from PATH.incomplete, if an earlier attempt left one, and renames it
// to PATH once its size and digest are right.
absl::Status DownloadFile(HttpClient& http, const Download& download);

}  // namespace quire

#endif  // QUIRE_COMMON_HUB_DOWNLOAD_H_
