// Parses the bodies of HTTP requests. These functions are pure. They check
// types and refuse options that are known but not implemented; ranges are the
// validator's. An error's message starts with the field's name and a colon.

#ifndef QUIRE_COORDINATOR_API_REQUEST_OPENAI_REQUEST_H_
#define QUIRE_COORDINATOR_API_REQUEST_OPENAI_REQUEST_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "coordinator/api/request/api_request.h"

namespace quire {

// The options that only shape the reply's JSON.
struct OpenAiReplyOptions {
  bool chat = false;
  bool echo = false;
  bool logprobs = false;
  bool prompt_logprobs = false;
  bool include_usage = false;
  bool continuous_usage = false;
  bool return_token_ids = false;
  bool return_tokens_as_token_ids = false;
};

struct OpenAiRequest {
  ApiRequest request;
  OpenAiReplyOptions reply;
};

struct HttpTokenizeRequest {
  TokenizeRequest request;
  bool return_token_strs = false;
};

absl::StatusOr<OpenAiRequest> ParseCompletionRequest(std::string_view body);
absl::StatusOr<OpenAiRequest> ParseChatRequest(std::string_view body);
absl::StatusOr<HttpTokenizeRequest> ParseTokenizeRequest(std::string_view body);
absl::StatusOr<DetokenizeRequest> ParseDetokenizeRequest(std::string_view body);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_REQUEST_OPENAI_REQUEST_H_
