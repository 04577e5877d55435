// The pre-tokenizer stages of tokenizer.json, which cut a text into words.

#ifndef QUIRE_COORDINATOR_TEXT_PRE_TOKENIZER_H_
#define QUIRE_COORDINATOR_TEXT_PRE_TOKENIZER_H_

#include <forward_list>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/text/pattern.h"

namespace quire {

// What becomes of each match.
enum class SplitBehavior {
  kRemoved,
  kIsolated,
  kMergedWithPrevious,
  kMergedWithNext,
  kContiguous,
};

struct SplitWords {
  Pattern pattern;
  SplitBehavior behavior = SplitBehavior::kIsolated;
  bool invert = false;
};

enum class PrependScheme { kNever, kFirst, kAlways };

// Writes spaces as `marker`, and may begin words that lack one with it.
struct MarkSpaces {
  std::string marker;
  PrependScheme prepend = PrependScheme::kAlways;
};

using PreTokenizerStage = std::variant<SplitWords, MarkSpaces>;

struct Words {
  std::vector<std::string_view> words;  // In the input, or in `rewritten`.
  std::forward_list<std::string> rewritten;
};

// `text` is valid UTF-8. `starts_input` is false after an added token.
absl::StatusOr<Words> PreTokenize(std::span<const PreTokenizerStage> stages,
                                  std::string_view text, bool starts_input);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_PRE_TOKENIZER_H_
