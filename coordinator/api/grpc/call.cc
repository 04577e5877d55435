#include "coordinator/api/grpc/call.h"

#include "common/status.h"
#include "coordinator/text/utf8.h"

namespace quire {

grpc::Status ToGrpcStatus(const absl::Status& status) {
  // Clients reject trailers past 8 KiB, and escaping can triple a message.
  constexpr size_t kMaxMessageBytes = 2000;
  return {static_cast<grpc::StatusCode>(status.code()),
          RepairUtf8(ToStd(status.message()).substr(0, kMaxMessageBytes))};
}

std::string_view FindMetadata(const grpc::CallbackServerContext& call,
                              const char* key) {
  const auto entry = call.client_metadata().find(key);
  if (entry == call.client_metadata().end()) return {};
  return {entry->second.data(), entry->second.size()};
}

absl::Status Admit(const Frontend& frontend,
                   const grpc::CallbackServerContext& call) {
  QUIRE_RETURN_IF_ERROR(
      frontend.Authenticate(FindMetadata(call, "authorization")));
  return frontend.CheckStarted();
}

grpc::ServerUnaryReactor* AnswerUnary(ServiceContext& service,
                                      grpc::CallbackServerContext* call,
                                      size_t request_bytes,
                                      std::function<absl::Status()> answer) {
  return AnswerUnary(service, call, Admit(service.frontend, *call),
                     request_bytes, std::move(answer));
}

grpc::ServerUnaryReactor* AnswerUnary(ServiceContext& service,
                                      grpc::CallbackServerContext* call,
                                      const absl::Status& admitted,
                                      size_t request_bytes,
                                      std::function<absl::Status()> answer) {
  grpc::ServerUnaryReactor* reactor = call->DefaultReactor();
  absl::Status status = admitted;
  if (status.ok()) {
    status = service.requests.Run(request_bytes,
                                  [reactor, answer = std::move(answer)] {
                                    reactor->Finish(ToGrpcStatus(answer()));
                                  });
  }
  if (!status.ok()) reactor->Finish(ToGrpcStatus(status));
  return reactor;
}

void GenerationCall::Start(ServiceContext& service,
                           const grpc::CallbackServerContext& call,
                           size_t request_bytes, Translate translate) {
  service_ = &service;
  self_ = shared_from_this();
  absl::Status status = Admit(service.frontend, call);
  if (status.ok()) {
    status = service.requests.Run(
        request_bytes, [self = self_, translate = std::move(translate)] {
          self->Submit(translate);
        });
  }
  if (!status.ok()) End(ToGrpcStatus(status));
}

void GenerationCall::Submit(const Translate& translate) {
  absl::StatusOr<ApiRequest> request = translate();
  if (!request.ok()) return End(ToGrpcStatus(request.status()));
  auto generation = service_->frontend.Generate(
      *std::move(request), [service = service_, weak = weak_from_this()] {
        service->writers.Run([weak] {
          if (const auto self = weak.lock()) {
            self->Advance(std::unique_lock(self->mutex_));
          }
        });
      });
  if (!generation.ok()) return End(ToGrpcStatus(generation.status()));
  std::unique_lock lock(mutex_);
  generation_ = *std::move(generation);
  busy_ = false;
  Advance(std::move(lock));
}

void GenerationCall::WriteDone(bool ok) {
  const auto self = shared_from_this();
  std::unique_lock lock(mutex_);
  busy_ = false;
  cancelled_ |= !ok;
  Advance(std::move(lock));
}

void GenerationCall::Cancelled() {
  const auto self = shared_from_this();
  std::unique_lock lock(mutex_);
  cancelled_ = true;
  Advance(std::move(lock));
}

void GenerationCall::Advance(std::unique_lock<std::mutex> lock) {
  if (cancelled_) generation_.reset();
  if (busy_) return;
  bool write = !cancelled_ && PrepareWrite();
  if (!write && generation_) {
    generation_->Read(update_);
    for (ChoiceDelta& delta : update_.choices) Add(*generation_, delta);
    if (update_.end) generation_.reset();
    write = PrepareWrite();
    if (!write && generation_) return;
  }
  busy_ = true;
  const bool cancelled = cancelled_;
  lock.unlock();
  if (write) return BeginWrite();
  End(cancelled ? grpc::Status::CANCELLED : ToGrpcStatus(*update_.end));
}

}  // namespace quire
