#include "coordinator/api/grpc/heartbeat.h"

#include <grpcpp/channel.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stop_token>
#include <utility>

#include "grpc/health/v1/health.grpc.pb.h"

namespace quire {

std::jthread StartHeartbeat(std::shared_ptr<grpc::Channel> channel) {
  return std::jthread(
      [channel = std::move(channel)](const std::stop_token& stop) {
        constexpr auto kPeriod = std::chrono::milliseconds(500);
        const auto stub = grpc::health::v1::Health::NewStub(channel);
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any stopped;
        while (!stopped.wait_for(lock, stop, kPeriod,
                                 [&] { return stop.stop_requested(); })) {
          grpc::ClientContext context;
          context.set_deadline(std::chrono::system_clock::now() + kPeriod);
          grpc::health::v1::HealthCheckResponse ignored;
          stub->Check(&context, {}, &ignored);
        }
      });
}

}  // namespace quire
