#include "coordinator/text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/status.h"
#include "coordinator/text/strings.h"
#include "coordinator/text/utf8.h"

namespace quire {
namespace {

// PCRE2's own \s also takes U+180E, which Oniguruma's does not.
std::string SpellOutWhitespace(std::string_view expression) {
  constexpr std::string_view kSpaces =
      R"(\t-\r \x{85}\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029})"
      R"(\x{202f}\x{205f}\x{3000}-\x{3000})";
  std::string result;
  bool in_class = false;
  while (!expression.empty()) {
    const std::string_view item =
        expression.substr(0, expression[0] == '\\' ? 2 : 1);
    expression.remove_prefix(item.size());
    if (item == "[" || item == "]") in_class = item == "[";
    if (item == "\\s") {
      result += in_class ? std::string(kSpaces) : Concat("[", kSpaces, "]");
    } else if (item == "\\S" && !in_class) {
      result += Concat("[^", kSpaces, "]");
    } else {
      result += item;
    }
  }
  return result;
}

std::string ErrorText(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  const int size = pcre2_get_error_message(code, text.data(), text.size());
  return {text.begin(), text.begin() + std::max(size, 0)};
}

PCRE2_SPTR Bytes(std::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.data());
}

struct MatchState {
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)>
      context{pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

absl::Status FindRegexMatches(const pcre2_code* code, std::string_view text,
                              std::vector<std::string_view>& matches) {
  thread_local const MatchState state;
  // Enough for any pattern that backtracks over its text a few times.
  pcre2_set_match_limit(
      state.context.get(),
      std::min<size_t>(100'000 + (16 * text.size()), UINT32_MAX));
  const size_t* span = pcre2_get_ovector_pointer(state.data.get());
  for (size_t from = 0; from < text.size();) {
    const int result =
        pcre2_match(code, Bytes(text), text.size(), from, PCRE2_NO_UTF_CHECK,
                    state.data.get(), state.context.get());
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) {
      return InvalidArgument("the tokenizer's pattern failed on this text: ",
                             ErrorText(result));
    }
    matches.push_back(text.substr(span[0], span[1] - span[0]));
    from = span[1] + (matches.back().empty() ? 1 : 0);
    while (from < text.size() && IsUtf8Continuation(text[from])) ++from;
  }
  return absl::OkStatus();
}

}  // namespace

Pattern Pattern::Literal(std::string_view text) {
  Pattern pattern;
  pattern.literal_ = text;
  return pattern;
}

absl::StatusOr<Pattern> Pattern::Regex(std::string_view expression) {
  const std::string translated = SpellOutWhitespace(expression);
  int error = 0;
  size_t offset = 0;
  pcre2_code* code = pcre2_compile(
      Bytes(translated), translated.size(),
      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error,
      &offset, nullptr);
  if (code == nullptr) {
    return InvalidArgument("bad regular expression '", Excerpt(expression),
                           "': ", ErrorText(error));
  }
  // Where executable memory is forbidden this fails, and PCRE2 interprets.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  Pattern pattern;
  pattern.code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  return pattern;
}

absl::Status Pattern::FindAll(std::string_view text,
                              std::vector<std::string_view>& matches) const {
  matches.clear();
  if (code_ != nullptr) return FindRegexMatches(code_.get(), text, matches);
  for (size_t at = Find(text, literal_); at != std::string_view::npos;
       at = Find(text, literal_, at + literal_.size())) {
    matches.push_back(text.substr(at, literal_.size()));
  }
  return absl::OkStatus();
}

}  // namespace quire
