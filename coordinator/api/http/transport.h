// HTTP/1.1 connections on event loops. It knows nothing of routes.

#ifndef QUIRE_COORDINATOR_API_HTTP_TRANSPORT_H_
#define QUIRE_COORDINATOR_API_HTTP_TRANSPORT_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "coordinator/api/options.h"

namespace quire {

inline constexpr size_t kMaxHttpHeaderBytes = size_t{64} << 10;

struct IncomingRequest {
  std::string method;
  std::string path;  // Without the query.
  // Header values, empty if absent. They hold no line break.
  std::string authorization;
  std::string request_id;
  std::string origin;
  std::string preflight_headers;
  std::string body;
};

// A reply, or the next part of one. One that comes in parts is sent chunked.
struct ReplyPart {
  // These three matter in the first part only, which is the first to have a
  // status.
  int status = 0;
  std::string_view content_type = "application/json";
  std::string headers;  // Lines, each ending in CRLF.

  std::string body;
  bool last = false;
};

// Destroyed as soon as the reply is complete or its client has left.
class ReplySource {
 public:
  virtual ~ReplySource() = default;

  // Adds what is ready, if anything, to an empty `part`. Called on the
  // connection's loop: at first, and then after a wake-up, once the socket has
  // taken the earlier parts.
  virtual void Poll(ReplyPart& part) = 0;
};

// Called on several loops at once. Must not block.
class RequestHandler {
 public:
  virtual ~RequestHandler() = default;

  // Sees a request before its body is read. It may refuse it, by making `reply`
  // a whole reply.
  virtual void Screen(const IncomingRequest& request, ReplyPart& reply) = 0;

  // Any thread may call `wake`, at any time, while the transport exists.
  virtual std::unique_ptr<ReplySource> Handle(IncomingRequest request,
                                              std::function<void()> wake) = 0;

  // The reply to a request that breaks the protocol or a limit.
  virtual ReplyPart Refuse(int status, std::string_view reason) = 0;
};

class HttpTransport {
 public:
  // `handler` must outlive the transport.
  static absl::StatusOr<std::unique_ptr<HttpTransport>> Start(
      const HttpOptions& options, int64_t max_body_bytes,
      RequestHandler& handler);

  virtual ~HttpTransport() = default;

  virtual int port() const = 0;

  // Returns once every connection is closed and its ReplySource destroyed.
  virtual void Stop() = 0;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_HTTP_TRANSPORT_H_
