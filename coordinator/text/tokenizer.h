// Text to token ids and back, from a Hugging Face tokenizer.json.

#ifndef QUIRE_COORDINATOR_TEXT_TOKENIZER_H_
#define QUIRE_COORDINATOR_TEXT_TOKENIZER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/text/tokenizer_config.h"

namespace quire {

struct TokenizerPipeline;

// Byte-level and byte-fallback BPE. Immutable, so any thread may call any
// method. An id outside the vocabulary is valid everywhere and has no text.
class Tokenizer {
 public:
  // Reads tokenizer.json and the optional files of TokenizerConfig. A stage
  // that is not implemented is refused by name.
  static absl::StatusOr<std::unique_ptr<Tokenizer>> Load(
      const std::string& model_folder);
  static absl::StatusOr<std::unique_ptr<Tokenizer>> FromJson(
      std::string_view tokenizer_json, TokenizerConfig config = {});
  ~Tokenizer();

  // `add_special_tokens` adds what the post-processor asks for, usually BOS:
  // true for completions, false for rendered chats. Fails on invalid UTF-8.
  // Takes time in proportion to the text, so keep it off the scheduler thread.
  absl::StatusOr<std::vector<int32_t>> Encode(std::string_view text,
                                              bool add_special_tokens) const;

  // Always valid UTF-8. Use Detokenizer for a stream.
  std::string Decode(std::span<const int32_t> ids,
                     bool skip_special_tokens) const;

  // What the token adds in the middle of a text. It need not be valid UTF-8.
  std::string_view TokenBytes(int32_t id) const;
  // The token as the vocabulary writes it, such as "Ġthe" or "<0x0A>".
  std::string_view TokenSpelling(int32_t id) const;
  std::optional<int32_t> FindToken(std::string_view spelling) const;
  bool IsSpecial(int32_t id) const;

  // One more than the highest id. The model's head may be wider.
  int32_t vocab_size() const;
  // As tokenizer_config.json names them. The model may declare more EOS ids.
  std::optional<int32_t> bos_id() const { return bos_id_; }
  std::optional<int32_t> eos_id() const { return eos_id_; }
  // Whether decoding drops one space from the start of a whole text.
  bool strips_leading_space() const;
  const TokenizerConfig& config() const { return config_; }

 private:
  Tokenizer(std::unique_ptr<TokenizerPipeline> pipeline,
            TokenizerConfig config);

  std::unique_ptr<const TokenizerPipeline> pipeline_;
  TokenizerConfig config_;
  std::optional<int32_t> bos_id_;
  std::optional<int32_t> eos_id_;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_TOKENIZER_H_
