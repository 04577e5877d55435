#include "common/hub/http_client.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "common/environment.h"
#include "common/status.h"

namespace quire {
namespace {

struct Transfer {
  CURL* handle;
  const HttpClient::BodySink& sink;
  absl::Status status;
};

int ReplyStatus(CURL* handle) {
  long status = 0;
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
  return static_cast<int>(status);
}

size_t OnBody(char* data, size_t /*one*/, size_t size, void* user) {
  auto& transfer = *static_cast<Transfer*>(user);
  const int status = ReplyStatus(transfer.handle);
  if (status / 100 == 2) transfer.status = transfer.sink(status, {data, size});
  return transfer.status.ok() ? size : 0;
}

}  // namespace

HttpClient::HttpClient(const HttpClientOptions& options)
    : handle_(curl_easy_init(), curl_easy_cleanup) {
  CURL* curl = handle();
  curl_slist* headers = curl_slist_append(nullptr, "Accept-Encoding: identity");
  for (const std::string& header : options.headers) {
    headers = curl_slist_append(headers, header.c_str());
  }
  if (!options.token.empty()) {
    // A line break would start another header.
    const std::string token =
        options.token.substr(0, options.token.find_first_of("\r\n"));
    headers = curl_slist_append(
        headers, Concat("Authorization: Bearer ", token).c_str());
  }
  headers_ = std::shared_ptr<curl_slist>(headers, curl_slist_free_all);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "quire");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
  SetStallSeconds(options.stall_seconds);
  if (!options.use_proxy) curl_easy_setopt(curl, CURLOPT_PROXY, "");
  const std::string authorities =
      GetEnv({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
  if (!authorities.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, authorities.c_str());
  }
}

void HttpClient::SetStallSeconds(int64_t seconds) {
  const long stall = std::clamp<long>(seconds, 1, 24L * 3600);
  curl_easy_setopt(handle(), CURLOPT_CONNECTTIMEOUT, stall);
  curl_easy_setopt(handle(), CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(handle(), CURLOPT_LOW_SPEED_TIME, stall);
}

absl::StatusOr<int> HttpClient::Head(const std::string& url) {
  curl_easy_setopt(handle(), CURLOPT_NOBODY, 1L);
  curl_easy_setopt(handle(), CURLOPT_FOLLOWLOCATION, 0L);
  curl_easy_setopt(handle(), CURLOPT_RANGE, nullptr);
  return Perform(url, [](int, std::string_view) { return absl::OkStatus(); });
}

absl::StatusOr<int> HttpClient::Get(const std::string& url, int64_t first_byte,
                                    const BodySink& sink) {
  curl_easy_setopt(handle(), CURLOPT_HTTPGET, 1L);
  curl_easy_setopt(handle(), CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(handle(), CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(handle(), CURLOPT_RANGE,
                   first_byte > 0 ? Concat(first_byte, "-").c_str() : nullptr);
  return Perform(url, sink);
}

absl::StatusOr<int> HttpClient::Get(const std::string& url, std::string& body) {
  constexpr size_t kMaxBytes = size_t{64} << 20;
  body.clear();
  return Get(url, 0, [&](int /*status*/, std::string_view bytes) {
    body += bytes;
    return body.size() <= kMaxBytes
               ? absl::OkStatus()
               : InvalidArgument("the reply from ", url, " is over 64 MiB");
  });
}

absl::StatusOr<int> HttpClient::Perform(const std::string& url,
                                        const BodySink& sink) {
  Transfer transfer{.handle = handle(), .sink = sink};
  std::array<char, CURL_ERROR_SIZE> error{};
  curl_easy_setopt(handle(), CURLOPT_URL, url.c_str());
  curl_easy_setopt(handle(), CURLOPT_WRITEFUNCTION, OnBody);
  curl_easy_setopt(handle(), CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(handle(), CURLOPT_ERRORBUFFER, error.data());
  const CURLcode code = curl_easy_perform(handle());
  curl_easy_setopt(handle(), CURLOPT_ERRORBUFFER, nullptr);
  QUIRE_RETURN_IF_ERROR(transfer.status);
  if (code != CURLE_OK) {
    return absl::UnavailableError(Concat(
        url, ": ", error[0] != 0 ? error.data() : curl_easy_strerror(code)));
  }
  return ReplyStatus(handle());
}

std::string HttpClient::Header(const char* name) const {
  curl_header* header = nullptr;
  const CURLHcode code =
      curl_easy_header(handle(), name, 0, CURLH_HEADER, -1, &header);
  return code == CURLHE_OK ? header->value : "";
}

std::string HttpClient::RedirectUrl() const {
  const char* url = nullptr;
  curl_easy_getinfo(handle(), CURLINFO_REDIRECT_URL, &url);
  return url != nullptr ? url : "";
}

std::string EscapeUrl(std::string_view text, std::string_view keep) {
  const std::string plain = Concat("-._~", keep);
  std::string escaped;
  for (const char c : text) {
    if (absl::ascii_isalnum(c) || plain.find(c) != std::string::npos) {
      escaped += c;
    } else {
      escaped += absl::AsciiStrToUpper(
          Concat("%", absl::Hex(static_cast<uint8_t>(c), absl::kZeroPad2)));
    }
  }
  return escaped;
}

}  // namespace quire
