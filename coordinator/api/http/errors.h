// Failures as OpenAI clients expect them.

#ifndef QUIRE_COORDINATOR_API_HTTP_ERRORS_H_
#define QUIRE_COORDINATOR_API_HTTP_ERRORS_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "coordinator/api/http/transport.h"

namespace quire {

// {"error": {...}}. A message that starts with a field's name and a colon gives
// that name as `param`.
void AppendErrorJson(const absl::Status& error, std::string& out);

ReplyPart ErrorReply(const absl::Status& error);
ReplyPart ErrorReply(int status, std::string_view message);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_HTTP_ERRORS_H_
