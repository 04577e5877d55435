#include "coordinator/text/chat_template.h"

#include <utility>

#include "common/file.h"
#include "common/status.h"
#include "coordinator/text/chat_messages.h"
#include "coordinator/text/jinja/interpreter.h"
#include "coordinator/text/json_value.h"
#include "coordinator/text/strings.h"

namespace quire {
namespace {

using jinja::Value;

// Marks where the last message ends. Its space shows whether the template
// trims.
constexpr std::string_view kContinueMark = "CONTINUE_FINAL_MESSAGE_TAG ";

struct Compiled {
  absl::Status status;
  std::string source;
  jinja::Node root;
  MessageStyle style;
};

Compiled Compile(std::string source, ChatContentFormat format) {
  Compiled compiled{.source = std::move(source)};
  absl::StatusOr<jinja::Node> root = jinja::Parse(compiled.source);
  compiled.status = Annotate(root.status(), "chat template");
  if (!root.ok()) return compiled;
  compiled.root = *std::move(root);
  compiled.style = MessageStyle::Detect(compiled.source, compiled.root);
  if (format != ChatContentFormat::kAuto) {
    compiled.style.takes_parts = format == ChatContentFormat::kParts;
    compiled.style.takes_strings = !compiled.style.takes_parts;
  }
  return compiled;
}

absl::StatusOr<std::string> ResolveFlag(const TokenizerConfig& config,
                                        const std::string& flag) {
  const auto named = config.chat_templates.find(flag);
  if (named != config.chat_templates.end()) return named->second;
  if (PathExists(flag)) return ReadTextFile(flag);
  if (flag.find_first_of("{}\n") != std::string::npos) return flag;
  return InvalidArgument("'", Excerpt(flag),
                         "' is not a file, Jinja source or the name of one of "
                         "the model's templates");
}

absl::StatusOr<Value> Convert(const nlohmann::ordered_json* json,
                              std::string_view field) {
  if (json == nullptr) return Value::None();
  absl::StatusOr<Value> value = ToTemplateValue(*json);
  QUIRE_RETURN_IF_ERROR(Annotate(value.status(), field));
  return value;
}

absl::Status AddKwargs(const nlohmann::ordered_json* json,
                       jinja::Dict& variables) {
  QUIRE_ASSIGN_OR_RETURN(const Value kwargs,
                         Convert(json, "chat_template_kwargs"));
  if (kwargs.absent()) return absl::OkStatus();
  if (!kwargs.is_dict()) {
    return InvalidArgument("chat_template_kwargs must be an object");
  }
  for (const auto& [name, value] : kwargs.dict().entries()) {
    variables.Set(name, value);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> CutAtMark(std::string_view text,
                                      std::string_view final_text) {
  const size_t at = text.rfind(TrimEnd(kContinueMark));
  if (at == std::string_view::npos || !Contains(text, Trim(final_text))) {
    return InvalidArgument(
        "continue_final_message is set, but the chat "
        "template drops or rewrites the final message");
  }
  const bool trimmed = !text.substr(at).starts_with(kContinueMark);
  return std::string(trimmed ? TrimEnd(text.substr(0, at))
                             : text.substr(0, at));
}

}  // namespace

struct ChatTemplate::State {
  Compiled plain;
  Compiled with_tools;
  jinja::Dict variables;
};

ChatTemplate::ChatTemplate(std::unique_ptr<State> state)
    : state_(std::move(state)) {}

ChatTemplate::~ChatTemplate() = default;

absl::StatusOr<std::unique_ptr<ChatTemplate>> ChatTemplate::Create(
    const TokenizerConfig& config, std::string_view flag,
    ChatContentFormat content_format) {
  auto state = std::make_unique<State>();
  const auto& templates = config.chat_templates;
  if (!flag.empty()) {
    absl::StatusOr<std::string> source = ResolveFlag(config, std::string(flag));
    QUIRE_RETURN_IF_ERROR(Annotate(source.status(), "--chat-template"));
    state->plain = Compile(*std::move(source), content_format);
    QUIRE_RETURN_IF_ERROR(state->plain.status);
  } else if (templates.contains("default")) {
    state->plain = Compile(templates.at("default"), content_format);
  } else {
    state->plain.status = InvalidArgument(
        "the model has no default chat template; start the server with "
        "--chat-template, or send a completion request");
  }
  state->with_tools = flag.empty() && templates.contains("tool_use")
                          ? Compile(templates.at("tool_use"), content_format)
                          : state->plain;
  state->variables.Set("documents", Value::None());
  for (const auto& [role, spelling] : config.special_tokens) {
    state->variables.Set(role, Value::String(spelling));
  }
  return std::unique_ptr<ChatTemplate>(new ChatTemplate(std::move(state)));
}

absl::StatusOr<std::string> ChatTemplate::Render(
    const nlohmann::ordered_json& messages,
    const ChatRenderOptions& options) const {
  QUIRE_ASSIGN_OR_RETURN(const Value tools, Convert(options.tools, "tools"));
  if (!tools.absent() && !tools.has_items()) {
    return InvalidArgument("tools must be an array");
  }
  const Compiled& chosen = tools.truthy() ? state_->with_tools : state_->plain;
  QUIRE_RETURN_IF_ERROR(chosen.status);
  if (options.continue_final_message && options.add_generation_prompt) {
    return InvalidArgument(
        "continue_final_message needs add_generation_prompt to be false");
  }
  QUIRE_ASSIGN_OR_RETURN(const Value sent, Convert(&messages, "messages"));
  QUIRE_ASSIGN_OR_RETURN(
      const PreparedMessages prepared,
      PrepareMessages(sent, chosen.style,
                      options.continue_final_message ? kContinueMark : ""));

  jinja::Dict variables = state_->variables;
  variables.Set("tools", Value::None());
  QUIRE_RETURN_IF_ERROR(AddKwargs(options.kwargs, variables));
  if (tools.truthy()) variables.Set("tools", tools);
  variables.Set("messages", prepared.messages);
  variables.Set("add_generation_prompt",
                Value::Bool(options.add_generation_prompt));
  absl::StatusOr<std::string> text =
      jinja::Render(chosen.root, std::move(variables));
  QUIRE_RETURN_IF_ERROR(Annotate(text.status(), "chat template"));
  if (!options.continue_final_message) return text;
  return CutAtMark(*text, prepared.final_text);
}

const absl::Status& ChatTemplate::status() const {
  return state_->plain.status;
}

std::string_view ChatTemplate::source(bool with_tools) const {
  return with_tools ? state_->with_tools.source : state_->plain.source;
}

}  // namespace quire
