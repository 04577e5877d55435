#include "coordinator/api/prompt_encoder.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "common/status.h"
#include "coordinator/api/request/request_fields.h"
#include "coordinator/text/strings.h"
#include "nlohmann/json.hpp"

namespace quire {
namespace {

absl::StatusOr<ChatContentFormat> ParseContentFormat(std::string_view name) {
  if (name == "auto") return ChatContentFormat::kAuto;
  if (name == "string") return ChatContentFormat::kString;
  if (name == "openai") return ChatContentFormat::kParts;
  return InvalidArgument(
      "--chat-template-content-format: must be auto, string or openai, not ",
      Excerpt(name));
}

// Puts a rendering error in the validator's form, "FIELD: problem".
absl::Status NameField(const absl::Status& error) {
  const std::string_view message = ToStd(error.message());
  for (const std::string_view field :
       {"messages", "tools", "chat_template_kwargs",
        "continue_final_message"}) {
    if (!message.starts_with(field)) continue;
    const size_t end = std::min(message.find_first_of(" :"), message.size());
    if (message.substr(end).starts_with(':')) return error;
    return InvalidArgument(message.substr(0, end), ":", message.substr(end));
  }
  return Annotate(error, "messages");
}

}  // namespace

PromptEncoder::PromptEncoder(const Tokenizer& tokenizer)
    : tokenizer_(tokenizer) {
  for (int32_t id = 0; id < tokenizer.vocab_size(); ++id) {
    longest_token_bytes_ =
        std::max(longest_token_bytes_, tokenizer.TokenSpelling(id).size());
  }
}

absl::StatusOr<std::unique_ptr<PromptEncoder>> PromptEncoder::Create(
    const FrontendOptions& options, const Tokenizer& tokenizer) {
  auto encoder = std::make_unique<PromptEncoder>(tokenizer);
  QUIRE_ASSIGN_OR_RETURN(
      const ChatContentFormat format,
      ParseContentFormat(options.chat_template_content_format));
  QUIRE_ASSIGN_OR_RETURN(
      encoder->chat_template_,
      ChatTemplate::Create(tokenizer.config(), options.chat_template, format));
  if (!options.default_chat_template_kwargs.empty()) {
    QUIRE_ASSIGN_OR_RETURN(Json kwargs,
                           ParseJsonObject(options.default_chat_template_kwargs,
                                           "--default-chat-template-kwargs"));
    encoder->default_kwargs_ = std::make_shared<Json>(std::move(kwargs));
  }
  return encoder;
}

absl::StatusOr<std::string> PromptEncoder::Render(
    const ChatPrompt& chat) const {
  ChatRenderOptions options{
      .tools = chat.tools.get(),
      .kwargs = default_kwargs_.get(),
      .add_generation_prompt =
          chat.add_generation_prompt.value_or(!chat.continue_final_message),
      .continue_final_message = chat.continue_final_message};
  Json merged;
  if (chat.kwargs) {
    merged = default_kwargs_ ? *default_kwargs_ : Json::object();
    for (const auto& [name, value] : chat.kwargs->items()) {
      // As in vLLM, these two mean that the caller has no preference.
      if (!value.is_null() && value != "auto") merged[name] = value;
    }
    options.kwargs = &merged;
  }
  auto text = chat_template_->Render(*chat.messages, options);
  if (!text.ok()) return NameField(text.status());
  return text;
}

absl::StatusOr<EncodedPrompt> PromptEncoder::Encode(
    Prompt prompt, const EncodeOptions& options) const {
  EncodedPrompt encoded;
  if (auto* tokens = std::get_if<std::vector<int32_t>>(&prompt)) {
    encoded.tokens = std::move(*tokens);
    return encoded;
  }
  const auto* chat = std::get_if<ChatPrompt>(&prompt);
  if (chat != nullptr) {
    QUIRE_ASSIGN_OR_RETURN(encoded.text, Render(*chat));
  } else {
    encoded.text = std::move(std::get<std::string>(prompt));
  }
  if (options.max_tokens &&
      encoded.text.size() > *options.max_tokens * longest_token_bytes_) {
    return InvalidArgument(options.field,
                           ": this model's maximum context length is ",
                           *options.max_tokens, " tokens, which cannot hold ",
                           encoded.text.size(), " bytes of text");
  }
  auto tokens = tokenizer_.Encode(
      encoded.text, options.add_special_tokens.value_or(chat == nullptr));
  if (!tokens.ok()) return Annotate(tokens.status(), options.field);
  encoded.tokens = *std::move(tokens);
  return encoded;
}

}  // namespace quire
