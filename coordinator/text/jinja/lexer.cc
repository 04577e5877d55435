#include "coordinator/text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "absl/strings/ascii.h"
#include "common/status.h"
#include "coordinator/text/strings.h"
#include "coordinator/text/utf8.h"

namespace quire::jinja {
namespace {

using Type = Token::Type;
constexpr size_t kNotFound = std::string_view::npos;

bool IsDigit(char32_t c) { return c >= '0' && c <= '9'; }
bool IsDigitOrUnderscore(char32_t c) { return IsDigit(c) || c == '_'; }
bool IsNameCharacter(char32_t c) {
  return c < 0x80 ? absl::ascii_isalnum(c) || c == '_' : !IsPythonSpace(c);
}
bool StartsWithDigit(std::string_view text, size_t at) {
  return at < text.size() && absl::ascii_isdigit(text[at]);
}

// The offset of the next "{{", "{%" or "{#".
size_t FindTag(std::string_view text) {
  size_t at = text.find('{');
  while (at != kNotFound && text.substr(at + 1, 1).find_first_of("{%#") != 0) {
    at = text.find('{', at + 1);
  }
  return at;
}

// If `text` begins with the tag {% keyword %}, the rest from its closing sign.
std::string_view MatchBareTag(std::string_view text, std::string_view keyword) {
  if (!text.starts_with("{%")) return {};
  text.remove_prefix(text.substr(2, 1).find_first_of("+-") == 0 ? 3 : 2);
  text = TrimStart(text);
  if (!text.starts_with(keyword)) return {};
  text = TrimStart(text.substr(keyword.size()));
  const bool closes = text.starts_with("%}") || text.starts_with("-%}") ||
                      text.starts_with("+%}");
  return closes ? text : std::string_view();
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  absl::StatusOr<std::vector<Token>> Run() {
    for (size_t at = FindTag(rest_); at != kNotFound; at = FindTag(rest_)) {
      TextBeforeTag(at);
      QUIRE_RETURN_IF_ERROR(Tag());
    }
    if (!rest_.empty()) Take(Type::kText, rest_.size());
    Take(Type::kEnd, 0);
    return std::move(tokens_);
  }

 private:
  absl::Status Error(std::string_view message) const {
    return InvalidArgument("line ", line_, ": ", message);
  }

  void Skip(size_t size) {
    line_ += static_cast<int>(std::ranges::count(rest_.substr(0, size), '\n'));
    rest_.remove_prefix(size);
  }
  void SkipTo(std::string_view tail) { Skip(rest_.size() - tail.size()); }

  void Take(Type type, size_t size) {
    tokens_.push_back({.type = type,
                       .text = std::string(rest_.substr(0, size)),
                       .line = line_});
    Skip(size);
  }

  void TextBeforeTag(size_t tag) {
    std::string_view text = rest_.substr(0, tag);
    const std::string_view sign = rest_.substr(tag + 2, 1);
    if (sign == "-") {
      text = TrimEnd(text);
    } else if (sign != "+" && rest_[tag + 1] != '{') {
      const size_t offset = source_.size() - rest_.size();
      const size_t line = text.rfind('\n') + 1;
      const bool starts_line =
          line > 0 || offset == 0 || source_[offset - 1] == '\n';
      if (starts_line && TrimStart(text.substr(line)).empty()) {
        text = text.substr(0, line);
      }
    }
    if (!text.empty()) Take(Type::kText, text.size());
    Skip(tag - text.size());
  }

  // Skips `closer` with its sign, and the whitespace that it trims, if it is
  // next.
  bool Close(std::string_view closer, bool trim_newline) {
    const char sign = rest_.empty() ? '\0' : rest_[0];
    const size_t at = sign == '-' || (sign == '+' && closer != "}}") ? 1 : 0;
    if (!rest_.substr(at).starts_with(closer)) return false;
    Skip(at + closer.size());
    if (sign == '-') SkipTo(TrimStart(rest_));
    if (at == 0 && trim_newline && rest_.starts_with('\n')) Skip(1);
    return true;
  }

  absl::Status Tag() {
    if (const auto end = MatchBareTag(rest_, "raw"); !end.empty()) {
      SkipTo(end);
      return Raw();
    }
    const char kind = rest_[1];
    kind == '#' ? Skip(2) : Take(Type::kSymbol, 2);
    if (rest_.starts_with('-') || rest_.starts_with('+')) Skip(1);
    if (kind != '#') return Code(kind == '{' ? "}}" : "%}");
    const size_t end = rest_.find("#}");
    if (end == kNotFound) return Error("a comment is never closed");
    const bool has_sign =
        end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+');
    Skip(has_sign ? end - 1 : end);
    Close("#}", /*trim_newline=*/true);
    return absl::OkStatus();
  }

  absl::Status Raw() {
    Close("%}", /*trim_newline=*/false);
    for (size_t at = rest_.find("{%"); at != kNotFound;
         at = rest_.find("{%", at + 1)) {
      const std::string_view end = MatchBareTag(rest_.substr(at), "endraw");
      if (end.empty()) continue;
      TextBeforeTag(at);
      SkipTo(end);
      Close("%}", /*trim_newline=*/true);
      return absl::OkStatus();
    }
    return Error("'raw' has no 'endraw'");
  }

  absl::Status Code(std::string_view closer) {
    int open_braces = 0;
    while (true) {
      SkipTo(TrimStart(rest_));
      if (rest_.empty()) return Error(Concat("missing '", closer, "'"));
      const int line = line_;
      if (open_braces == 0 && Close(closer, closer == "%}")) {
        tokens_.push_back(
            {.type = Type::kSymbol, .text = std::string(closer), .line = line});
        return absl::OkStatus();
      }
      const char first = rest_[0];
      if (first == '{') ++open_braces;
      if (first == '}') --open_braces;
      const size_t name =
          rest_.size() - TrimStart(rest_, IsNameCharacter).size();
      if (first == '"' || first == '\'') {
        QUIRE_RETURN_IF_ERROR(String());
      } else if (absl::ascii_isdigit(first)) {
        Number();
      } else if (name > 0) {
        Take(Type::kName, name);
      } else {
        const std::string_view pair = rest_.substr(0, 2);
        const bool is_pair = pair == "//" || pair == "**" || pair == "==" ||
                             pair == "!=" || pair == "<=" || pair == ">=";
        Take(Type::kSymbol, is_pair ? 2 : 1);
      }
    }
  }

  void Number() {
    std::string_view tail = TrimStart(rest_, IsDigitOrUnderscore);
    const size_t integer_tail = tail.size();
    // In `a.0.1` the numbers are indices.
    if (tokens_.back().type != Type::kSymbol || tokens_.back().text != ".") {
      if (tail.starts_with('.') && StartsWithDigit(tail, 1)) {
        tail = TrimStart(tail.substr(1), IsDigitOrUnderscore);
      }
      if (tail.starts_with('e') || tail.starts_with('E')) {
        const size_t digits =
            tail.substr(1, 1).find_first_of("+-") == 0 ? 2 : 1;
        if (StartsWithDigit(tail, digits))
          tail = TrimStart(tail.substr(digits), IsDigit);
      }
    }
    Take(tail.size() == integer_tail ? Type::kInteger : Type::kFloat,
         rest_.size() - tail.size());
    std::erase(tokens_.back().text, '_');
  }

  absl::Status String() {
    Token token{.type = Type::kString, .line = line_};
    const char quote = rest_[0];
    Skip(1);
    while (!rest_.starts_with(quote)) {
      if (rest_.size() < 2) return Error("a string is never closed");
      if (rest_[0] == '\\') {
        Skip(1);
        QUIRE_RETURN_IF_ERROR(Escape(token.text));
      } else {
        token.text += rest_[0];
        Skip(1);
      }
    }
    Skip(1);
    tokens_.push_back(std::move(token));
    return absl::OkStatus();
  }

  // Reads what follows a backslash, by Python's rules.
  absl::Status Escape(std::string& out) {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    const char letter = rest_[0];
    if (const size_t at = kLetters.find(letter);
        at != kNotFound || letter == '\n') {
      if (at != kNotFound) out += kMeanings[at];
      Skip(1);
      return absl::OkStatus();
    }
    if (letter == 'N') return Error("the escape \\N is not supported");
    const size_t width = std::string_view("xuU").find(letter);
    const bool hex = width != kNotFound;
    if (!hex && (letter < '0' || letter > '7')) {
      out += '\\';
      return absl::OkStatus();
    }
    if (hex) Skip(1);
    const size_t wanted = hex ? size_t{2} << width : 3;
    const char* digits = rest_.data();
    uint32_t code_point = 0;
    const size_t size =
        std::from_chars(digits, digits + std::min(wanted, rest_.size()),
                        code_point, hex ? 16 : 8)
            .ptr -
        digits;
    if ((hex && size != wanted) || code_point > 0x10FFFF ||
        (code_point >= 0xD800 && code_point <= 0xDFFF)) {
      return Error("a string has a bad escape");
    }
    AppendCodePoint(code_point, out);
    Skip(size);
    return absl::OkStatus();
  }

  std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

absl::StatusOr<std::vector<Token>> Tokenize(std::string_view source) {
  std::string text = ReplaceAll(ReplaceAll(source, "\r\n", "\n"), "\r", "\n");
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).Run();
}

}  // namespace quire::jinja
