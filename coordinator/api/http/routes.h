// What each HTTP path does.

#ifndef QUIRE_COORDINATOR_API_HTTP_ROUTES_H_
#define QUIRE_COORDINATOR_API_HTTP_ROUTES_H_

#include <chrono>
#include <functional>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "coordinator/api/frontend.h"
#include "coordinator/api/http/transport.h"

namespace quire {

struct RouteCall {
  const Frontend& frontend;
  IncomingRequest request;  // Its request_id is never empty.
  bool caller_chose_id;
  std::function<void()> wake;
  std::chrono::steady_clock::time_point arrival;
};

using RouteResult = absl::StatusOr<std::unique_ptr<ReplySource>>;

enum class RouteKind {
  kProbe,    // Needs no key, and runs on the loop.
  kMonitor,  // Needs no key.
  kApi,
  kAdmin,
};

struct Route {
  std::string_view method;
  std::string_view path;  // If it ends in a slash, a prefix.
  RouteKind kind;
  RouteResult (*run)(const RouteCall&);
};

// Prefers the route with this method. Null if none has this path.
const Route* FindRoute(std::string_view method, std::string_view path);

std::unique_ptr<ReplySource> WholeReply(ReplyPart reply);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_HTTP_ROUTES_H_
