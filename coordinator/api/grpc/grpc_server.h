// The public gRPC server: quire.v1.Inference, vllm.grpc.engine.VllmEngine,
// health and reflection.

#ifndef QUIRE_COORDINATOR_API_GRPC_GRPC_SERVER_H_
#define QUIRE_COORDINATOR_API_GRPC_GRPC_SERVER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "coordinator/api/options.h"

namespace quire {

class Frontend;

class GrpcServer {
 public:
  // Binds the port and serves from gRPC's threads. It may start before the
  // engine is ready. `frontend` must outlive the server.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(
      const ListenOptions& options, Frontend& frontend);

  virtual ~GrpcServer() = default;  // Stops.

  virtual int port() const = 0;

  // Closes the port, gives calls that are under way a moment to finish, and
  // cancels the rest. Drain or stop the engine first.
  virtual void Stop() = 0;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_GRPC_GRPC_SERVER_H_
