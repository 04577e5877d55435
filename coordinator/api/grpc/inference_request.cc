#include "coordinator/api/grpc/inference_request.h"

#include <memory>
#include <optional>
#include <utility>

#include "common/status.h"
#include "coordinator/api/request/request_fields.h"
#include "nlohmann/json.hpp"

namespace quire {
namespace {

template <typename T>
std::optional<T> If(bool present, T value) {
  return present ? std::optional(value) : std::nullopt;
}

void SetUnlessEmpty(const char* key, const std::string& text, Json& object) {
  if (!text.empty()) object[key] = text;
}

Json MessageToJson(const v1::ChatMessage& proto) {
  Json message;
  message["role"] = proto.role();
  message["content"] = proto.content();
  SetUnlessEmpty("name", proto.name(), message);
  SetUnlessEmpty("reasoning", proto.reasoning(), message);
  SetUnlessEmpty("tool_call_id", proto.tool_call_id(), message);
  for (const v1::ToolCall& call : proto.tool_calls()) {
    Json& entry = message["tool_calls"].emplace_back();
    entry["id"] = call.id();
    entry["type"] = "function";
    entry["function"]["name"] = call.name();
    entry["function"]["arguments"] =
        call.arguments_json().empty() ? "{}" : call.arguments_json();
  }
  return message;
}

absl::StatusOr<Json> ToolToJson(const v1::Tool& proto) {
  if (proto.name().empty()) {
    return InvalidArgument("chat.tools.name: is required");
  }
  Json tool;
  tool["type"] = "function";
  Json& function = tool["function"];
  function["name"] = proto.name();
  SetUnlessEmpty("description", proto.description(), function);
  if (!proto.parameters_json().empty()) {
    QUIRE_ASSIGN_OR_RETURN(
        function["parameters"],
        ParseJsonObject(proto.parameters_json(), "chat.tools.parameters_json"));
  }
  return absl::StatusOr<Json>(std::move(tool));
}

absl::StatusOr<ChatPrompt> ChatFromProto(const v1::Chat& proto) {
  // As over HTTP, where each message is an object of at least two members.
  if (proto.messages_size() + proto.tools_size() > kMaxJsonMembers / 2) {
    return InvalidArgument("chat: has more than ", kMaxJsonMembers / 2,
                           " messages and tools");
  }
  ChatPrompt chat;
  Json messages = Json::array();
  for (const v1::ChatMessage& message : proto.messages()) {
    messages.push_back(MessageToJson(message));
  }
  chat.messages = std::make_shared<Json>(std::move(messages));
  Json tools;
  for (const v1::Tool& tool : proto.tools()) {
    QUIRE_ASSIGN_OR_RETURN(tools.emplace_back(), ToolToJson(tool));
  }
  if (!tools.empty()) chat.tools = std::make_shared<Json>(std::move(tools));
  if (!proto.template_kwargs_json().empty()) {
    QUIRE_ASSIGN_OR_RETURN(Json kwargs,
                           ParseJsonObject(proto.template_kwargs_json(),
                                           "chat.template_kwargs_json"));
    chat.kwargs = std::make_shared<Json>(std::move(kwargs));
  }
  chat.add_generation_prompt =
      If(proto.has_add_generation_prompt(), proto.add_generation_prompt());
  chat.continue_final_message = proto.continue_final_message();
  return chat;
}

absl::Status ReadPrompt(const v1::GenerateRequest& proto, ApiRequest& request) {
  Prompt& prompt = request.prompts.emplace_back();
  if (proto.has_text()) {
    request.names.prompt = "text";
    prompt = proto.text();
  } else if (proto.has_token_ids()) {
    request.names.prompt = "token_ids";
    const auto& ids = proto.token_ids().ids();
    prompt = std::vector<int32_t>(ids.begin(), ids.end());
  } else if (proto.has_chat()) {
    request.names.prompt = "chat";
    QUIRE_ASSIGN_OR_RETURN(prompt, ChatFromProto(proto.chat()));
  } else {
    return InvalidArgument(
        "prompt: one of text, token_ids and chat is required");
  }
  return absl::OkStatus();
}

void ReadSampling(const v1::Sampling& proto, ApiRequest& request) {
  SamplingOptions& sampling = request.sampling;
  sampling.temperature = If(proto.has_temperature(), proto.temperature());
  sampling.top_k = If(proto.has_top_k(), proto.top_k());
  sampling.top_p = If(proto.has_top_p(), proto.top_p());
  sampling.min_p = If(proto.has_min_p(), proto.min_p());
  sampling.repetition_penalty =
      If(proto.has_repetition_penalty(), proto.repetition_penalty());
  sampling.frequency_penalty =
      If(proto.has_frequency_penalty(), proto.frequency_penalty());
  sampling.presence_penalty =
      If(proto.has_presence_penalty(), proto.presence_penalty());
  request.seed = If(proto.has_seed(), proto.seed());
  request.logit_bias.insert(proto.logit_bias().begin(),
                            proto.logit_bias().end());
  if (proto.has_n()) request.n = proto.n();
}

void ReadStopping(const v1::Stopping& proto, ApiRequest& request) {
  request.max_tokens = If(proto.has_max_tokens(), proto.max_tokens());
  request.min_tokens = proto.min_tokens();
  request.names.stop = "stop_strings";
  request.stop.assign(proto.stop_strings().begin(), proto.stop_strings().end());
  request.stop_token_ids.assign(proto.stop_token_ids().begin(),
                                proto.stop_token_ids().end());
  request.ignore_eos = proto.ignore_eos();
}

void ReadOutput(const v1::OutputOptions& proto, ApiRequest& request) {
  request.logprobs = If(proto.has_logprobs(), proto.logprobs());
  request.prompt_logprobs =
      If(proto.has_prompt_logprobs(), proto.prompt_logprobs());
  request.sampling.skip_special_tokens =
      If(proto.has_skip_special_tokens(), proto.skip_special_tokens());
  request.include_stop_str_in_output = proto.include_stop_in_text();
}

}  // namespace

absl::StatusOr<ApiRequest> FromProto(const v1::GenerateRequest& proto,
                                     bool stream) {
  ApiRequest request;
  QUIRE_RETURN_IF_ERROR(ReadPrompt(proto, request));
  request.id = proto.request_id();
  request.model = proto.model();
  request.stream = stream;
  ReadSampling(proto.sampling(), request);
  ReadStopping(proto.stopping(), request);
  ReadOutput(proto.output(), request);
  request.add_special_tokens =
      If(proto.has_add_special_tokens(), proto.add_special_tokens());
  request.truncate_prompt_tokens =
      If(proto.has_truncate_prompt_tokens(), proto.truncate_prompt_tokens());
  request.priority = proto.priority();
  request.prompt_adapter = proto.prompt_adapter();
  request.cache_salt = proto.cache_salt();
  return request;
}

absl::StatusOr<TokenizeRequest> FromProto(const v1::TokenizeRequest& proto) {
  TokenizeRequest request;
  if (proto.has_chat()) {
    QUIRE_ASSIGN_OR_RETURN(request.prompt, ChatFromProto(proto.chat()));
  } else if (proto.has_text()) {
    request.prompt = proto.text();
  } else {
    return InvalidArgument("prompt: one of text and chat is required");
  }
  request.model = proto.model();
  request.add_special_tokens =
      If(proto.has_add_special_tokens(), proto.add_special_tokens());
  return request;
}

}  // namespace quire
