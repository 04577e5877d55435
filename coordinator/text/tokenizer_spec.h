// The contents of tokenizer.json, checked and reduced to the stages we run.

#ifndef QUIRE_COORDINATOR_TEXT_TOKENIZER_SPEC_H_
#define QUIRE_COORDINATOR_TEXT_TOKENIZER_SPEC_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/text/added_tokens.h"
#include "coordinator/text/bpe.h"
#include "coordinator/text/normalizer.h"
#include "coordinator/text/pre_tokenizer.h"

namespace quire {

inline constexpr int32_t kMaxTokenId = (1 << 22) - 1;

struct AddedTokenSpec {
  std::string_view content;
  AddedToken token;  // Has no id yet.
  bool special = true;
  bool normalized = false;  // Matched in the normalized text, not the original.
};

// Decoding treats each token alone, apart from one leading space.
struct DecoderSpec {
  std::vector<std::pair<std::string, std::string>> replacements;
  bool byte_level = false;
  bool byte_fallback = false;
  bool strip_leading_space = false;
};

struct TokenizerSpec {
  std::shared_ptr<const void> storage;  // Holds the text of every string_view.
  std::vector<AddedTokenSpec> added_tokens;
  std::vector<NormalizerStage> normalizer;
  std::vector<PreTokenizerStage> pre_tokenizer;
  BpeSpec model;
  std::vector<int32_t> prefix_ids;  // What add_special_tokens adds.
  std::vector<int32_t> suffix_ids;
  DecoderSpec decoder;
};

// `config_json` is tokenizer_config.json, which may list more added tokens.
absl::StatusOr<TokenizerSpec> ParseTokenizerSpec(std::string_view json,
                                                 std::string_view config_json);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_TOKENIZER_SPEC_H_
