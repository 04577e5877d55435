// The literal strings and regular expressions of tokenizer.json.

#ifndef QUIRE_COORDINATOR_TEXT_PATTERN_H_
#define QUIRE_COORDINATOR_TEXT_PATTERN_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

struct pcre2_real_code_8;

namespace quire {

// Immutable and cheap to copy.
class Pattern {
 public:
  // `text` is not empty.
  static Pattern Literal(std::string_view text);
  // `expression` is written for Oniguruma, as `tokenizers` runs it.
  static absl::StatusOr<Pattern> Regex(std::string_view expression);

  // Replaces `matches` with the matches in `text`, which is valid UTF-8.
  absl::Status FindAll(std::string_view text,
                       std::vector<std::string_view>& matches) const;

  // Empty for a regular expression.
  const std::string& literal() const { return literal_; }

 private:
  std::string literal_;
  std::shared_ptr<const pcre2_real_code_8> code_;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_PATTERN_H_
