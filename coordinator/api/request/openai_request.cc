#include "coordinator/api/request/openai_request.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/strings/numbers.h"
#include "common/status.h"
#include "coordinator/api/request/request_fields.h"
#include "coordinator/text/strings.h"
#include "nlohmann/json.hpp"

namespace quire {
namespace {

constexpr int64_t kDefaultCompletionTokens = 16;

struct Unsupported {
  std::string_view name;
  std::string_view reason;
};

constexpr std::string_view kNeedsGrammar =
    "needs constrained decoding, which is not implemented";
constexpr std::string_view kNotImplemented = "is not implemented";

// Ignoring one of these would silently give a different answer.
constexpr Unsupported kUnsupported[] = {
    {"structured_outputs", kNeedsGrammar},
    {"guided_json", kNeedsGrammar},
    {"guided_regex", kNeedsGrammar},
    {"guided_choice", kNeedsGrammar},
    {"guided_grammar", kNeedsGrammar},
    {"allowed_token_ids", kNeedsGrammar},
    {"bad_words", kNeedsGrammar},
    {"thinking_token_budget", kNeedsGrammar},
    {"use_beam_search", kNotImplemented},
    {"suffix", kNotImplemented},
    {"prompt_embeds", kNotImplemented},
    {"logprob_token_ids", kNotImplemented},
    {"repetition_detection", kNotImplemented},
    {"kv_transfer_params", kNotImplemented},
    {"watermarking", kNotImplemented},
    {"audio", kNotImplemented},
    {"functions", "is not implemented; use tools"},
    {"chat_template", "can only be set by the server's --chat-template"},
};

bool AsksForNothing(const Json& value) {
  return value == false || value.empty() ||
         (value.is_string() && value.get_ref<const std::string&>().empty());
}

bool HasType(const Json& value, std::string_view type) {
  const auto member = value.find("type");
  return member != value.end() && member->is_string() &&
         member->get_ref<const std::string&>() == type;
}

void RefuseUnsupported(RequestFields& fields) {
  for (const auto& [name, reason] : kUnsupported) {
    const Json* value = fields.Find(name);
    if (value != nullptr && !AsksForNothing(*value)) fields.Fail(name, reason);
  }
  const Json* format = fields.Find("response_format");
  if (format != nullptr && !HasType(*format, "text")) {
    fields.Fail("response_format",
                Concat("any type but \"text\" ", kNeedsGrammar));
  }
}

void ReadStop(RequestFields& fields, std::vector<std::string>& stop) {
  Json* value = fields.Find("stop");
  if (value == nullptr) return;
  if (!value->is_array()) {
    return fields.Convert("stop", *value, stop.emplace_back());
  }
  for (Json& element : *value) {
    fields.Convert("stop", element, stop.emplace_back());
    if (!fields.status().ok()) return;
  }
}

void ReadLogitBias(RequestFields& fields, std::map<int32_t, double>& bias) {
  Json* value = fields.Find("logit_bias");
  if (value == nullptr) return;
  if (!value->is_object()) {
    return fields.Fail("logit_bias", "must map token ids to numbers");
  }
  for (auto& [key, amount] : value->get_ref<Json::object_t&>()) {
    int32_t token = 0;
    if (!absl::SimpleAtoi(key, &token)) {
      return fields.Fail("logit_bias",
                         Concat("'", Excerpt(key), "' is not a token id"));
    }
    fields.Convert("logit_bias", amount, bias[token]);
  }
}

void ReadStreamOptions(RequestFields& fields, OpenAiRequest& parsed) {
  fields.Read("stream", parsed.request.stream);
  Json* value = fields.Find("stream_options");
  if (value == nullptr) return;
  if (!value->is_object()) {
    return fields.Fail("stream_options", "must be an object");
  }
  RequestFields options(*value);
  options.Read("include_usage", parsed.reply.include_usage);
  options.Read("continuous_usage_stats", parsed.reply.continuous_usage);
  parsed.reply.continuous_usage &= parsed.reply.include_usage;
  if (!options.status().ok()) {
    fields.Fail("stream_options", ToStd(options.status().message()));
  }
}

// What completions and chats have in common.
void ReadGeneration(RequestFields& fields, OpenAiRequest& parsed) {
  ApiRequest& request = parsed.request;
  RefuseUnsupported(fields);
  fields.Read("model", request.model);
  fields.Read("request_id", request.id);
  fields.Read("add_special_tokens", request.add_special_tokens);
  fields.Read("truncate_prompt_tokens", request.truncate_prompt_tokens);
  std::string side = "left";
  fields.Read("truncation_side", side);
  request.truncate_right = side == "right";
  if (side != "left" && side != "right") {
    fields.Fail("truncation_side", R"(must be "left" or "right")");
  }

  ReadSamplingOptions(fields, request.sampling);
  fields.Read("seed", request.seed);
  ReadLogitBias(fields, request.logit_bias);
  fields.Read("n", request.n);
  int64_t best_of = request.n;
  fields.Read("best_of", best_of);
  if (best_of > request.n) fields.Fail("best_of", "must not be more than n");

  fields.Read("max_tokens", request.max_tokens);
  if (fields.Find("max_completion_tokens") != nullptr) {
    request.names.max_tokens = "max_completion_tokens";
    fields.Read("max_completion_tokens", request.max_tokens);
  }
  fields.Read("min_tokens", request.min_tokens);
  ReadStop(fields, request.stop);
  fields.Read("stop_token_ids", request.stop_token_ids);
  fields.Read("ignore_eos", request.ignore_eos);
  fields.Read("include_stop_str_in_output", request.include_stop_str_in_output);

  fields.Read("echo", request.echo);
  fields.Read("priority", request.priority);
  fields.Read("cache_salt", request.cache_salt);
  fields.Read("return_token_ids", parsed.reply.return_token_ids);
  fields.Read("return_tokens_as_token_ids",
              parsed.reply.return_tokens_as_token_ids);
  ReadStreamOptions(fields, parsed);
  fields.Read("prompt_logprobs", request.prompt_logprobs);
  parsed.reply.prompt_logprobs = request.prompt_logprobs.has_value();
}

Prompt ReadPrompt(RequestFields& fields, Json& value) {
  if (value.is_string()) return std::move(value.get_ref<std::string&>());
  std::vector<int32_t> tokens;
  if (value.is_array()) {
    fields.Convert("prompt", value, tokens);
  } else {
    fields.Fail("prompt",
                "must be a string, a list of token ids, or a list of either");
  }
  return tokens;
}

void ReadPrompts(RequestFields& fields, std::vector<Prompt>& prompts) {
  Json* value = fields.Find("prompt");
  if (value == nullptr) return fields.Fail("prompt", "is required");
  if (!value->is_array() || value->empty() || value->front().is_number()) {
    prompts.push_back(ReadPrompt(fields, *value));
    return;
  }
  if (value->size() > kMaxChoices) {
    return fields.Fail("prompt",
                       Concat("has more than ", kMaxChoices, " prompts"));
  }
  for (Json& element : *value) {
    prompts.push_back(ReadPrompt(fields, element));
    if (!fields.status().ok()) return;
  }
}

bool IsFunctionTool(const Json& tool) {
  const auto function = tool.find("function");
  if (function == tool.end()) return false;
  if (tool.contains("type") && !HasType(tool, "function")) return false;
  const auto name = function->find("name");
  return name != function->end() && name->is_string();
}

// Fields of their own that reach the template as variables, as in vLLM.
SharedJson ReadTemplateKwargs(RequestFields& fields) {
  SharedJson given = fields.TakeObject("chat_template_kwargs");
  const SharedJson documents = fields.TakeList("documents");
  std::optional<std::string> effort;
  fields.Read("reasoning_effort", effort);
  if (!documents && !effort) return given;

  auto kwargs = std::make_shared<Json>(given ? *given : Json::object());
  if (documents) (*kwargs)["documents"] = *documents;
  if (effort) {
    (*kwargs)["reasoning_effort"] = *effort;
    kwargs->emplace("enable_thinking", *effort != "none");
  }
  return kwargs;
}

ChatPrompt ReadChat(RequestFields& fields) {
  ChatPrompt chat;
  chat.messages = fields.TakeList("messages");
  if (!chat.messages) fields.Fail("messages", "is required");
  chat.tools = fields.TakeList("tools");
  if (chat.tools && chat.tools->empty()) chat.tools = nullptr;
  if (chat.tools &&
      !std::all_of(chat.tools->begin(), chat.tools->end(), IsFunctionTool)) {
    fields.Fail(
        "tools",
        R"(each must be {"type": "function", "function": {"name": ...}})");
  }
  chat.kwargs = ReadTemplateKwargs(fields);
  fields.Read("add_generation_prompt", chat.add_generation_prompt);
  fields.Read("continue_final_message", chat.continue_final_message);
  return chat;
}

void ReadToolChoice(RequestFields& fields, ApiRequest& request) {
  fields.Read("parallel_tool_calls", request.parallel_tool_calls);
  const Json* choice = fields.Find("tool_choice");
  if (choice == nullptr || *choice == "auto") return;
  if (*choice == "none") {
    request.parse_tool_calls = false;
  } else if (*choice == "required" || choice->is_object()) {
    fields.Fail("tool_choice", Concat("forcing a call ", kNeedsGrammar));
  } else {
    fields.Fail("tool_choice", R"(must be "auto" or "none")");
  }
}

void ReadChatLogprobs(RequestFields& fields, OpenAiRequest& parsed) {
  int64_t alternatives = 0;
  fields.Read("logprobs", parsed.reply.logprobs);
  fields.Read("top_logprobs", alternatives);
  parsed.request.names.logprobs = "top_logprobs";
  if (parsed.reply.logprobs) {
    parsed.request.logprobs = alternatives;
  } else if (alternatives != 0) {
    fields.Fail("top_logprobs", "needs logprobs to be true");
  }
}

}  // namespace

absl::StatusOr<OpenAiRequest> ParseCompletionRequest(std::string_view body) {
  QUIRE_ASSIGN_OR_RETURN(Json object, ParseJsonObject(body, "body"));
  RequestFields fields(object);
  OpenAiRequest parsed;
  ApiRequest& request = parsed.request;
  ReadGeneration(fields, parsed);
  ReadPrompts(fields, request.prompts);
  fields.Read("logprobs", request.logprobs);
  QUIRE_RETURN_IF_ERROR(fields.status());

  request.default_max_tokens = kDefaultCompletionTokens;
  request.prompt_in_each_choice =
      request.echo || request.prompt_logprobs || parsed.reply.return_token_ids;
  parsed.reply.echo = request.echo;
  parsed.reply.logprobs = request.logprobs.has_value();
  if (request.echo && request.logprobs && !request.prompt_logprobs) {
    request.prompt_logprobs = request.logprobs;
    request.names.prompt_logprobs = "logprobs";
  }
  return parsed;
}

absl::StatusOr<OpenAiRequest> ParseChatRequest(std::string_view body) {
  QUIRE_ASSIGN_OR_RETURN(Json object, ParseJsonObject(body, "body"));
  RequestFields fields(object);
  OpenAiRequest parsed;
  parsed.reply.chat = true;
  ApiRequest& request = parsed.request;
  request.names.prompt = "messages";
  ReadGeneration(fields, parsed);
  if (request.echo) fields.Fail("echo", "is only for /v1/completions");
  request.prompts.emplace_back(ReadChat(fields));
  ReadToolChoice(fields, request);
  ReadChatLogprobs(fields, parsed);
  fields.Read("include_reasoning", request.include_reasoning);
  QUIRE_RETURN_IF_ERROR(fields.status());
  return parsed;
}

absl::StatusOr<HttpTokenizeRequest> ParseTokenizeRequest(
    std::string_view body) {
  QUIRE_ASSIGN_OR_RETURN(Json object, ParseJsonObject(body, "body"));
  RequestFields fields(object);
  HttpTokenizeRequest parsed;
  fields.Read("model", parsed.request.model);
  fields.Read("add_special_tokens", parsed.request.add_special_tokens);
  fields.Read("return_token_strs", parsed.return_token_strs);
  if (fields.Find("messages") != nullptr) {
    RefuseUnsupported(fields);
    parsed.request.prompt = ReadChat(fields);
  } else if (fields.Find("prompt") != nullptr) {
    fields.Read("prompt", parsed.request.prompt.emplace<std::string>());
  } else {
    fields.Fail("prompt", "is required, unless there are messages");
  }
  QUIRE_RETURN_IF_ERROR(fields.status());
  return parsed;
}

absl::StatusOr<DetokenizeRequest> ParseDetokenizeRequest(
    std::string_view body) {
  QUIRE_ASSIGN_OR_RETURN(Json object, ParseJsonObject(body, "body"));
  RequestFields fields(object);
  DetokenizeRequest request;
  if (fields.Find("tokens") == nullptr) fields.Fail("tokens", "is required");
  fields.Read("model", request.model);
  fields.Read("tokens", request.tokens);
  fields.Read("skip_special_tokens", request.skip_special_tokens);
  QUIRE_RETURN_IF_ERROR(fields.status());
  return request;
}

}  // namespace quire
