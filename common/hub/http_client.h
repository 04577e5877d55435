// A blocking HTTP client over libcurl.

#ifndef QUIRE_COMMON_HUB_HTTP_CLIENT_H_
#define QUIRE_COMMON_HUB_HTTP_CLIENT_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace quire {

struct HttpClientOptions {
  // Sent as a bearer token, but not to another host after a redirect.
  std::string token;
  int64_t stall_seconds = 30;  // The longest time without progress.
  bool use_proxy = true;       // The one that https_proxy and the like name.
  std::vector<std::string> headers;  // Each as "Name: value".
};

// Keeps its connections open between requests. Transport errors are
// UNAVAILABLE; an HTTP error is a result like any other.
class HttpClient {
 public:
  // Takes the next bytes of a 2xx reply, and that reply's status.
  using BodySink = std::function<absl::Status(int status, std::string_view)>;

  explicit HttpClient(const HttpClientOptions& options);

  void SetStallSeconds(int64_t seconds);

  // These return the reply's status. Only Head leaves redirects unfollowed.
  absl::StatusOr<int> Head(const std::string& url);
  absl::StatusOr<int> Get(const std::string& url, int64_t first_byte,
                          const BodySink& sink);
  absl::StatusOr<int> Get(const std::string& url, std::string& body);

  // Of the last reply. Empty if absent.
  std::string Header(const char* name) const;
  std::string RedirectUrl() const;

  // The configured CURL*, for a caller that drives transfers itself.
  void* handle() const { return handle_.get(); }

 private:
  absl::StatusOr<int> Perform(const std::string& url, const BodySink& sink);

  std::shared_ptr<void> headers_;
  std::unique_ptr<void, void (*)(void*)> handle_;
};

// Percent-encodes all but unreserved characters and those in `keep`.
std::string EscapeUrl(std::string_view text, std::string_view keep = "");

}  // namespace quire

#endif  // QUIRE_COMMON_HUB_HTTP_CLIENT_H_
