#include "coordinator/api/http/errors.h"

#include "common/status.h"
#include "coordinator/api/http/json_writer.h"

namespace quire {
namespace {

int HttpStatusOf(const absl::Status& error) {
  switch (error.code()) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kAlreadyExists:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kUnimplemented:
      return 400;
    case absl::StatusCode::kUnauthenticated:
      return 401;
    case absl::StatusCode::kPermissionDenied:
      return 403;
    case absl::StatusCode::kNotFound:
      return 404;
    case absl::StatusCode::kResourceExhausted:
    case absl::StatusCode::kUnavailable:
      return 503;
    default:
      return 500;
  }
}

std::string_view ErrorType(int status) {
  switch (status) {
    case 401:
      return "AuthenticationError";
    case 403:
      return "PermissionDeniedError";
    case 404:
      return "NotFoundError";
    case 500:
      return "InternalServerError";
    case 503:
      return "ServiceUnavailableError";
    default:
      return "BadRequestError";
  }
}

// Empty unless the message starts like "messages[0].role: ".
std::string_view NamedField(std::string_view message) {
  const size_t end =
      message.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.[]");
  if (end == std::string_view::npos || message[end] != ':') return {};
  return message.substr(0, end);
}

void AppendError(int status, std::string_view message, std::string& out) {
  JsonWriter json(out);
  json.BeginObject().Key("error").BeginObject();
  json.Key("message").String(message).Key("type").String(ErrorType(status));
  const std::string_view field = NamedField(message);
  json.Key("param");
  field.empty() || status >= 500 ? json.Null() : json.String(field);
  json.Key("code").Int(status).EndObject().EndObject();
}

}  // namespace

void AppendErrorJson(const absl::Status& error, std::string& out) {
  AppendError(HttpStatusOf(error), ToStd(error.message()), out);
}

ReplyPart ErrorReply(const absl::Status& error) {
  return ErrorReply(HttpStatusOf(error), ToStd(error.message()));
}

ReplyPart ErrorReply(int status, std::string_view message) {
  ReplyPart reply{.status = status, .last = true};
  if (status == 401) reply.headers = "WWW-Authenticate: Bearer\r\n";
  if (status == 503) reply.headers = "Retry-After: 1\r\n";
  AppendError(status, message, reply.body);
  return reply;
}

}  // namespace quire
