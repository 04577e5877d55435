// Finds a model on disk or on the Hugging Face Hub. The cache is laid out as
// huggingface_hub lays it out, so each reuses what the other has fetched.

#ifndef QUIRE_COMMON_HUB_HUB_H_
#define QUIRE_COMMON_HUB_HUB_H_

#include <chrono>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/hub/http_client.h"

namespace quire {

struct HubOptions {
  // Reads the HF_* variables and the token file.
  static HubOptions FromEnvironment();

  std::string endpoint = "https://huggingface.co";
  std::string cache_dir;
  HttpClientOptions http;
  // How long a silent Hub may delay a model that is cached.
  int64_t update_check_seconds = 10;
  bool offline = false;
  bool show_progress = true;
  std::chrono::milliseconds retry_pause{500};
};

struct ModelQuery {
  std::string name;      // A folder, or OWNER/NAME on the Hub.
  std::string revision;  // A branch, tag or commit. Empty for main.
  bool weights = true;
  // Sees the folder once all but the weights are there, and may refuse it.
  std::function<absl::Status(const std::string& folder)> inspect;
};

// Returns a folder with the model's config, tokenizer and safetensors weights,
// downloading only those that the cache lacks. If the Hub cannot be reached, a
// cached copy serves.
absl::StatusOr<std::string> FetchModel(const ModelQuery& query,
                                       const HubOptions& options);

// The same for a PEFT adapter. Of the Hub's files, only adapter_config.json and
// adapter_model.safetensors are fetched.
absl::StatusOr<std::string> FetchAdapter(const std::string& name,
                                         const HubOptions& options);

}  // namespace quire

#endif  // QUIRE_COMMON_HUB_HUB_H_
