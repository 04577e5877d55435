#include "coordinator/api/http/http_server.h"

#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "common/status.h"
#include "coordinator/api/frontend.h"
#include "coordinator/api/http/errors.h"
#include "coordinator/api/http/routes.h"
#include "coordinator/api/http/transport.h"
#include "coordinator/api/task_pool.h"
#include "coordinator/text/strings.h"

namespace quire {
namespace {

// Each stream takes a descriptor, and the usual soft limit is 1,024.
void RaiseOpenFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

bool IsUsableRequestId(std::string_view id) {
  constexpr size_t kMaxBytes = 200;
  return !id.empty() && id.size() <= kMaxBytes &&
         std::all_of(id.begin(), id.end(), absl::ascii_isprint);
}

std::string_view MethodOf(const IncomingRequest& request) {
  if (request.method == "HEAD") return "GET";
  return request.method;
}

// A reply whose source may be made later, on another thread. It adds the
// headers that every reply has.
class PendingReply final : public ReplySource {
 public:
  class Slot {
   public:
    void Fill(RouteResult result) {
      const std::lock_guard lock(mutex_);
      source_ = result.ok() ? *std::move(result)
                            : WholeReply(ErrorReply(result.status()));
    }
    ReplySource* source() {
      const std::lock_guard lock(mutex_);
      return source_.get();
    }

   private:
    std::mutex mutex_;
    std::unique_ptr<ReplySource> source_;
  };

  explicit PendingReply(std::string headers) : headers_(std::move(headers)) {}

  // It expires when the client leaves.
  std::weak_ptr<Slot> slot() const { return slot_; }

  void Poll(ReplyPart& part) override {
    ReplySource* source = slot_->source();
    if (source == nullptr) return;
    source->Poll(part);
    if (part.status != 0) part.headers += headers_;
  }

 private:
  std::string headers_;
  std::shared_ptr<Slot> slot_ = std::make_shared<Slot>();
};

class Server final : public HttpServer, public RequestHandler {
 public:
  explicit Server(Frontend& frontend) : frontend_(frontend) {}
  ~Server() override { Stop(); }

  absl::Status Open(const HttpOptions& options) {
    allowed_origins_ = options.allowed_origins;
    QUIRE_ASSIGN_OR_RETURN(
        transport_, HttpTransport::Start(
                        options, frontend_.options().max_request_bytes, *this));
    return absl::OkStatus();
  }

  int port() const override { return transport_->port(); }

  void Stop() override {
    if (transport_) transport_->Stop();
    pool_.reset();
  }

  void Screen(const IncomingRequest& request, ReplyPart& reply) override {
    if (IsPreflight(request)) return;
    const Route* route = FindRoute(MethodOf(request), request.path);
    const RouteKind kind = route != nullptr ? route->kind : RouteKind::kApi;
    if (kind == RouteKind::kProbe || kind == RouteKind::kMonitor) return;
    const absl::Status key =
        kind == RouteKind::kAdmin
            ? frontend_.AuthenticateAdmin(request.authorization)
            : frontend_.Authenticate(request.authorization);
    if (!key.ok()) {
      reply = ErrorReply(key);
      reply.headers += CorsHeaders(request);
    }
  }

  std::unique_ptr<ReplySource> Handle(IncomingRequest request,
                                      std::function<void()> wake) override {
    const bool caller_chose_id = IsUsableRequestId(request.request_id);
    if (!caller_chose_id) request.request_id = RandomId("");
    auto reply = std::make_unique<PendingReply>(Concat(
        "X-Request-Id: ", request.request_id, "\r\n", CorsHeaders(request)));
    const auto slot = reply->slot();

    const Route* route = FindRoute(MethodOf(request), request.path);
    if (std::optional<ReplyPart> answer = AnswerAtOnce(request, route)) {
      slot.lock()->Fill(WholeReply(*std::move(answer)));
      return reply;
    }
    RouteCall call{frontend_, std::move(request), caller_chose_id,
                   std::move(wake), std::chrono::steady_clock::now()};
    if (route->kind == RouteKind::kProbe) {
      slot.lock()->Fill(route->run(call));
      return reply;
    }
    const size_t size = call.request.body.size();
    const absl::Status queued =
        pool_->Run(size, [route, slot, call = std::move(call)] {
          if (slot.expired()) return;
          RouteResult result = route->run(call);
          if (const auto waiting = slot.lock())
            waiting->Fill(std::move(result));
          call.wake();
        });
    if (!queued.ok()) slot.lock()->Fill(queued);
    return reply;
  }

  ReplyPart Refuse(int status, std::string_view reason) override {
    return ErrorReply(status, reason);
  }

 private:
  // The reply to a request that is not to run `route`.
  std::optional<ReplyPart> AnswerAtOnce(const IncomingRequest& request,
                                        const Route* route) const {
    if (IsPreflight(request)) {
      return ReplyPart{
          .status = 200,
          .headers = Concat("Access-Control-Allow-Methods: GET, "
                            "POST\r\nAccess-Control-Allow-Headers: ",
                            request.preflight_headers, "\r\n"),
          .last = true};
    }
    if (route == nullptr) {
      return ErrorReply(404, "there is no route " + Excerpt(request.path));
    }
    if (route->method != MethodOf(request)) {
      ReplyPart reply = ErrorReply(405, Concat("use ", route->method));
      reply.headers += Concat("Allow: ", route->method, "\r\n");
      return reply;
    }
    const absl::Status started = frontend_.CheckStarted();
    if (!started.ok()) return ErrorReply(started);
    return std::nullopt;
  }

  bool AllowsOrigin(const std::string& origin) const {
    return !origin.empty() &&
           std::any_of(allowed_origins_.begin(), allowed_origins_.end(),
                       [&](const std::string& allowed) {
                         return allowed == "*" || allowed == origin;
                       });
  }

  bool IsPreflight(const IncomingRequest& request) const {
    return request.method == "OPTIONS" && AllowsOrigin(request.origin);
  }

  std::string CorsHeaders(const IncomingRequest& request) const {
    if (!AllowsOrigin(request.origin)) return "";
    return Concat("Access-Control-Allow-Origin: ", request.origin,
                  "\r\nVary: Origin\r\n");
  }

  Frontend& frontend_;
  std::vector<std::string> allowed_origins_;
  std::unique_ptr<HttpTransport> transport_;
  std::optional<RequestPool> pool_{std::in_place};
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(
    const HttpOptions& options, Frontend& frontend) {
  RaiseOpenFileLimit();
  std::signal(SIGPIPE, SIG_IGN);
  auto server = std::make_unique<Server>(frontend);
  QUIRE_RETURN_IF_ERROR(server->Open(options));
  return server;
}

}  // namespace quire
