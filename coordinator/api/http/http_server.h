// The OpenAI-compatible HTTP server.

#ifndef QUIRE_COORDINATOR_API_HTTP_HTTP_SERVER_H_
#define QUIRE_COORDINATOR_API_HTTP_HTTP_SERVER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "coordinator/api/options.h"

namespace quire {

class Frontend;

class HttpServer {
 public:
  // Binds the port and serves from threads of its own. It may start before the
  // engine is ready. `frontend` must outlive the server.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(
      const HttpOptions& options, Frontend& frontend);

  virtual ~HttpServer() = default;  // Stops.

  virtual int port() const = 0;

  // Closes the port, gives replies that are under way a moment to be written,
  // and drops the rest. Drain or stop the engine first.
  virtual void Stop() = 0;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_HTTP_HTTP_SERVER_H_
