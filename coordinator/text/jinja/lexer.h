// Cuts a template into tokens, as Jinja does with trim_blocks and
// lstrip_blocks.

#ifndef QUIRE_COORDINATOR_TEXT_JINJA_LEXER_H_
#define QUIRE_COORDINATOR_TEXT_JINJA_LEXER_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace quire::jinja {

struct Token {
  enum class Type {
    kText,
    kName,
    kSymbol,  // An operator, a bracket, or one of {{ }} {% %}.
    kString,  // With its escapes resolved.
    kInteger,
    kFloat,
    kEnd,
  };

  Type type = Type::kEnd;
  std::string text;
  int line = 0;
};

// `source` is valid UTF-8. The last token is kEnd.
absl::StatusOr<std::vector<Token>> Tokenize(std::string_view source);

}  // namespace quire::jinja

#endif  // QUIRE_COORDINATOR_TEXT_JINJA_LEXER_H_
