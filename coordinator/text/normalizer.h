// The normalizer stages of tokenizer.json.

#ifndef QUIRE_COORDINATOR_TEXT_NORMALIZER_H_
#define QUIRE_COORDINATOR_TEXT_NORMALIZER_H_

#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "absl/status/statusor.h"
#include "coordinator/text/pattern.h"

namespace quire {

// NFC, NFD, NFKC or NFKD.
struct UnicodeForm {
  bool compose = true;
  bool compatibility = false;
};

struct PrependText {
  std::string prefix;
};

struct ReplaceText {
  Pattern pattern;
  std::string replacement;
};

using NormalizerStage = std::variant<UnicodeForm, PrependText, ReplaceText>;

// `text` is valid UTF-8.
absl::StatusOr<std::string> Normalize(std::span<const NormalizerStage> stages,
                                      std::string_view text);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_NORMALIZER_H_
