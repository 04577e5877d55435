// The life of a gRPC call, whichever service it belongs to.

#ifndef QUIRE_COORDINATOR_API_GRPC_CALL_H_
#define QUIRE_COORDINATOR_API_GRPC_CALL_H_

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "coordinator/api/frontend.h"
#include "coordinator/api/task_pool.h"

namespace quire {

// What the services share. It outlives every call.
struct ServiceContext {
  explicit ServiceContext(const Frontend& shared) : frontend(shared) {}

  const Frontend& frontend;
  RequestPool requests;
  // Builds and sends responses, which is too slow for the engine's thread.
  TaskPool writers{ThreadsForCores(4, 1, 4)};
};

grpc::Status ToGrpcStatus(const absl::Status& status);

// Empty if the call has no such metadata.
std::string_view FindMetadata(const grpc::CallbackServerContext& call,
                              const char* key);

// Checks the API key, and that the model has loaded.
absl::Status Admit(const Frontend& frontend,
                   const grpc::CallbackServerContext& call);

// Runs `answer` on the request pool, if the call is admitted.
grpc::ServerUnaryReactor* AnswerUnary(ServiceContext& service,
                                      grpc::CallbackServerContext* call,
                                      size_t request_bytes,
                                      std::function<absl::Status()> answer);

// The same, where `admitted` stands in for Admit.
grpc::ServerUnaryReactor* AnswerUnary(ServiceContext& service,
                                      grpc::CallbackServerContext* call,
                                      const absl::Status& admitted,
                                      size_t request_bytes,
                                      std::function<absl::Status()> answer);

// Runs one generation for one call, and deletes itself afterwards.
class GenerationCall : public std::enable_shared_from_this<GenerationCall> {
 public:
  using Translate = std::function<absl::StatusOr<ApiRequest>()>;

  virtual ~GenerationCall() = default;

  // `translate` runs on the request pool, before the call can finish.
  void Start(ServiceContext& service, const grpc::CallbackServerContext& call,
             size_t request_bytes, Translate translate);

 protected:
  // gRPC's events.
  void WriteDone(bool ok);
  void Cancelled();
  void Done() { const auto last_owner = std::move(self_); }

 private:
  // These never overlap with each other.

  // Turns news of one choice into responses.
  virtual void Add(const GenerationReader& generation, ChoiceDelta& delta) = 0;
  // Takes the next response, if there is one, for BeginWrite.
  virtual bool PrepareWrite() = 0;
  virtual void BeginWrite() = 0;
  virtual void End(const grpc::Status& status) = 0;

  void Submit(const Translate& translate);
  // Does the next thing, unless an operation is under way. Unlocks first.
  void Advance(std::unique_lock<std::mutex> lock);

  ServiceContext* service_ = nullptr;
  std::shared_ptr<GenerationCall> self_;  // Until Done.
  std::mutex mutex_;                      // Guards the rest.
  bool busy_ = true;                      // Submitting, writing or finished.
  bool cancelled_ = false;
  std::unique_ptr<GenerationReader> generation_;  // Null once it has ended.
  GenerationUpdate update_;
};

// `Format` is called as format(generation, delta, responses), and appends to a
// std::deque<Response>.
template <typename Response, typename Format>
class StreamingCall final : public GenerationCall,
                            public grpc::ServerWriteReactor<Response> {
 public:
  explicit StreamingCall(Format format) : format_(std::move(format)) {}

  void OnWriteDone(bool ok) override { WriteDone(ok); }
  void OnCancel() override { Cancelled(); }
  void OnDone() override { Done(); }

 private:
  void Add(const GenerationReader& generation, ChoiceDelta& delta) override {
    format_(generation, delta, responses_);
  }
  bool PrepareWrite() override {
    if (responses_.empty()) return false;
    writing_ = std::move(responses_.front());
    responses_.pop_front();
    return true;
  }
  void BeginWrite() override { this->StartWrite(&writing_); }
  void End(const grpc::Status& status) override { this->Finish(status); }

  Format format_;
  std::deque<Response> responses_;
  Response writing_;
};

// `format` fills in the call's one response, a choice at a time.
class UnaryCall final : public GenerationCall, public grpc::ServerUnaryReactor {
 public:
  using Format = std::function<void(const GenerationReader&, ChoiceDelta&)>;

  explicit UnaryCall(Format format) : format_(std::move(format)) {}

  void OnCancel() override { Cancelled(); }
  void OnDone() override { Done(); }

 private:
  void Add(const GenerationReader& generation, ChoiceDelta& delta) override {
    format_(generation, delta);
  }
  bool PrepareWrite() override { return false; }
  void BeginWrite() override {}
  void End(const grpc::Status& status) override { Finish(status); }

  Format format_;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_GRPC_CALL_H_
