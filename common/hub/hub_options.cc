#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "common/environment.h"
#include "common/file.h"
#include "common/hub/hub.h"

namespace quire {
namespace {

std::string PathFromEnv(std::initializer_list<const char*> names,
                        const std::string& fallback) {
  std::string path = GetEnv(names);
  if (path.empty()) path = fallback;
  return path.starts_with("~/") ? GetEnv({"HOME"}) + path.substr(1) : path;
}

}  // namespace

HubOptions HubOptions::FromEnvironment() {
  HubOptions options;
  if (const std::string endpoint = GetEnv({"HF_ENDPOINT"}); !endpoint.empty()) {
    options.endpoint = endpoint.substr(0, endpoint.find_last_not_of('/') + 1);
  }
  const std::string home =
      PathFromEnv({"HF_HOME"},
                  PathFromEnv({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface");
  options.cache_dir =
      PathFromEnv({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home + "/hub");
  options.offline = IsEnvOn({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  options.show_progress = !IsEnvOn({"HF_HUB_DISABLE_PROGRESS_BARS"});
  if (int64_t seconds = 0;
      absl::SimpleAtoi(GetEnv({"HF_HUB_DOWNLOAD_TIMEOUT"}), &seconds)) {
    options.http.stall_seconds = seconds;
  }
  if (int64_t seconds = 0;
      absl::SimpleAtoi(GetEnv({"HF_HUB_ETAG_TIMEOUT"}), &seconds)) {
    options.update_check_seconds = seconds;
  }
  std::string& token = options.http.token;
  token = GetEnv({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (token.empty()) {
    token = ReadTextFile(PathFromEnv({"HF_TOKEN_PATH"}, home + "/token"))
                .value_or("");
  }
  absl::StripAsciiWhitespace(&token);
  return options;
}

}  // namespace quire
