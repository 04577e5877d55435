// grpc.health.v1, in place of gRPC's built-in service, which has to be told of
// each change and which reflection cannot describe.

#include <grpcpp/alarm.h>

#include <atomic>
#include <chrono>
#include <string>

#include "coordinator/api/grpc/services.h"
#include "grpc/health/v1/health.grpc.pb.h"

namespace quire {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

HealthCheckResponse::ServingStatus StatusOf(const Frontend& frontend,
                                            const std::string& service) {
  absl::Status status;
  if (service == "liveness") {
    status = frontend.CheckLive();
  } else if (service.empty() || service == "quire.v1.Inference" ||
             service == "vllm.grpc.engine.VllmEngine") {
    status = frontend.CheckReady();
  } else {
    return HealthCheckResponse::SERVICE_UNKNOWN;
  }
  return status.ok() ? HealthCheckResponse::SERVING
                     : HealthCheckResponse::NOT_SERVING;
}

// Polls, and writes each change. Either a write or the alarm is pending, until
// the call is cancelled.
class Watcher final : public grpc::ServerWriteReactor<HealthCheckResponse> {
 public:
  Watcher(const Frontend& frontend, const std::string& service)
      : frontend_(frontend), service_(service) {
    Poll();
  }

  void OnWriteDone(bool ok) override {
    ok ? Poll() : Finish(grpc::Status::CANCELLED);
  }
  void OnCancel() override { cancelled_ = true; }
  void OnDone() override { delete this; }

 private:
  void Poll() {
    constexpr auto kInterval = std::chrono::milliseconds(100);
    if (cancelled_) return Finish(grpc::Status::CANCELLED);
    const auto status = StatusOf(frontend_, service_);
    if (status != response_.status()) {
      response_.set_status(status);
      return StartWrite(&response_);
    }
    // An alarm cannot be set again from its own callback.
    alarm_ = std::make_unique<grpc::Alarm>();
    alarm_->Set(std::chrono::system_clock::now() + kInterval,
                [this](bool) { Poll(); });
  }

  const Frontend& frontend_;
  const std::string& service_;
  HealthCheckResponse response_;
  std::unique_ptr<grpc::Alarm> alarm_;
  std::atomic<bool> cancelled_ = false;
};

class HealthService final : public grpc::health::v1::Health::CallbackService {
 public:
  explicit HealthService(const Frontend& frontend) : frontend_(frontend) {}

  grpc::ServerUnaryReactor* Check(grpc::CallbackServerContext* context,
                                  const HealthCheckRequest* request,
                                  HealthCheckResponse* response) override {
    response->set_status(StatusOf(frontend_, request->service()));
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(response->status() == HealthCheckResponse::SERVICE_UNKNOWN
                        ? grpc::Status(grpc::NOT_FOUND, "service: is unknown")
                        : grpc::Status::OK);
    return reactor;
  }

  grpc::ServerWriteReactor<HealthCheckResponse>* Watch(
      grpc::CallbackServerContext* /*context*/,
      const HealthCheckRequest* request) override {
    return new Watcher(frontend_, request->service());
  }

 private:
  const Frontend& frontend_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeHealthService(ServiceContext& service) {
  return std::make_unique<HealthService>(service.frontend);
}

}  // namespace quire
