#ifndef QUIRE_COORDINATOR_API_GRPC_HEARTBEAT_H_
#define QUIRE_COORDINATOR_API_GRPC_HEARTBEAT_H_

#include <memory>
#include <thread>

namespace grpc {
class Channel;
}  // namespace grpc

namespace quire {

// gRPC's callback threads sleep for 100 ms after an idle second, and a request
// that arrives then waits for them. The returned thread keeps one awake, with
// health checks on `channel`, until it is destroyed.
std::jthread StartHeartbeat(std::shared_ptr<grpc::Channel> channel);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_GRPC_HEARTBEAT_H_
