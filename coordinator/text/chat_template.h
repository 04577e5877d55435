// Renders chat messages into a prompt, as transformers does.

#ifndef QUIRE_COORDINATOR_TEXT_CHAT_TEMPLATE_H_
#define QUIRE_COORDINATOR_TEXT_CHAT_TEMPLATE_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "coordinator/text/tokenizer_config.h"
#include "nlohmann/json_fwd.hpp"

namespace quire {

struct ChatRenderOptions {
  // An array of OpenAI tool definitions. Null, JSON null or [] mean no tools.
  const nlohmann::ordered_json* tools = nullptr;
  // An object of further template variables (chat_template_kwargs), or null.
  const nlohmann::ordered_json* kwargs = nullptr;
  bool add_generation_prompt = true;
  // Ends the prompt inside the last message. Excludes add_generation_prompt.
  bool continue_final_message = false;
};

// vLLM's --chat-template-content-format: how a template wants message content.
enum class ChatContentFormat {
  kAuto,    // As sent if the template handles that, else the other form.
  kString,  // Text parts are joined with line feeds.
  kParts,   // A list of {"type": "text", "text": ...}; vLLM calls it "openai".
};

// Immutable, so any thread may render.
class ChatTemplate {
 public:
  // Uses the templates and special tokens of `config` (Tokenizer::config()).
  // `flag` is the value of --chat-template, if any: the name of one of the
  // model's templates, a file's path, or Jinja source. A bad `flag` is an
  // error. A model whose own template is missing or broken still loads, so that
  // completions work: status() and Render then give the reason.
  static absl::StatusOr<std::unique_ptr<ChatTemplate>> Create(
      const TokenizerConfig& config, std::string_view flag = {},
      ChatContentFormat content_format = ChatContentFormat::kAuto);
  ~ChatTemplate();

  // `messages` is an array of messages as OpenAI clients send them. It is
  // checked and adapted here, as in vLLM: content may be a string, null or a
  // list of text parts; a tool call's `arguments` string is parsed; reasoning
  // goes by both its names; and "developer" becomes "system" for a template
  // that does not know the role. Every failure is InvalidArgument and names the
  // field, or the template's line and construct.
  // Encode the result without adding special tokens.
  absl::StatusOr<std::string> Render(const nlohmann::ordered_json& messages,
                                     const ChatRenderOptions& options) const;

  // Whether chat is possible at all.
  const absl::Status& status() const;
  // The Jinja source for requests with or without tools; empty if there is
  // none. The two differ only if the model has a "tool_use" template.
  std::string_view source(bool with_tools = false) const;

 private:
  struct State;
  explicit ChatTemplate(std::unique_ptr<State> state);

  std::unique_ptr<const State> state_;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_CHAT_TEMPLATE_H_
