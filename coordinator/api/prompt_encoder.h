// Turns a text or a chat into token ids.

#ifndef QUIRE_COORDINATOR_API_PROMPT_ENCODER_H_
#define QUIRE_COORDINATOR_API_PROMPT_ENCODER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/api/options.h"
#include "coordinator/api/request/api_request.h"
#include "coordinator/text/chat_template.h"
#include "coordinator/text/tokenizer.h"

namespace quire {

struct EncodedPrompt {
  std::vector<int32_t> tokens;
  std::string text;  // What was tokenized. Empty for a prompt of ids.
};

struct EncodeOptions {
  std::string_view field = "prompt";
  std::optional<bool> add_special_tokens;
  // A text that is sure to have more tokens than this is refused unread.
  std::optional<int32_t> max_tokens;
};

// Immutable, so any thread may encode.
class PromptEncoder {
 public:
  // `tokenizer` must outlive the encoder.
  static absl::StatusOr<std::unique_ptr<PromptEncoder>> Create(
      const FrontendOptions& options, const Tokenizer& tokenizer);
  explicit PromptEncoder(const Tokenizer& tokenizer);

  absl::StatusOr<EncodedPrompt> Encode(Prompt prompt,
                                       const EncodeOptions& options) const;

  const ChatTemplate& chat_template() const { return *chat_template_; }

 private:
  absl::StatusOr<std::string> Render(const ChatPrompt& chat) const;

  const Tokenizer& tokenizer_;
  size_t longest_token_bytes_ = 1;
  std::unique_ptr<ChatTemplate> chat_template_;
  SharedJson default_kwargs_;  // May be null.
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_PROMPT_ENCODER_H_
