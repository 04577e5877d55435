#include "coordinator/text/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "common/status.h"
#include "coordinator/text/utf8.h"

namespace quire {
namespace {

// No real normalizer makes a text this much longer; NFKD's worst case is 11.
constexpr size_t kMaxGrowth = 32;

int CombiningClass(int32_t code_point) {
  return utf8proc_get_property(code_point)->combining_class;
}

// utf8proc's own ordering is a bubble sort, which a run of marks makes
// quadratic.
void OrderMarks(std::vector<int32_t>& code_points) {
  const auto is_mark = [](int32_t c) { return CombiningClass(c) != 0; };
  for (auto end = code_points.begin(); end != code_points.end();) {
    const auto begin = std::find_if(end, code_points.end(), is_mark);
    end = std::find_if_not(begin, code_points.end(), is_mark);
    if (end - begin < 2) continue;
    std::ranges::stable_sort(begin, end, {}, CombiningClass);
  }
}

// Appends the decomposed characters of `pending` in their final form.
void Flush(UnicodeForm form, std::vector<int32_t>& pending, std::string& out) {
  if (pending.size() > 1) OrderMarks(pending);
  if (pending.size() > 1 && form.compose) {
    pending.resize(utf8proc_normalize_utf32(
        pending.data(), std::ssize(pending),
        static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE)));
  }
  for (const int32_t code_point : pending) AppendCodePoint(code_point, out);
  pending.clear();
}

absl::Status Apply(UnicodeForm form, std::string& text) {
  // utf8proc before 2.11 would merge this vowel into a preceding syllable.
  constexpr char32_t kHangulOYae = 0x11A7;
  const auto is_ascii = [](char c) { return static_cast<uint8_t>(c) < 0x80; };
  const auto options = static_cast<utf8proc_option_t>(
      UTF8PROC_DECOMPOSE | (form.compatibility ? UTF8PROC_COMPAT : 0));
  std::string result;
  result.reserve(text.size());
  std::vector<int32_t> pending;
  std::array<int32_t, 18> parts{};  // U+FDFA has the longest decomposition.
  for (std::string_view rest = text; !rest.empty();) {
    // Nothing combines across the start of an ASCII character.
    const size_t ascii =
        std::ranges::find_if_not(rest, is_ascii) - rest.begin();
    if (ascii > 0) {
      Flush(form, pending, result);
      result += rest.substr(0, ascii - 1);
      pending.push_back(static_cast<uint8_t>(rest[ascii - 1]));
      rest.remove_prefix(ascii);
      continue;
    }
    const char32_t code_point = PopCodePoint(rest);
    if (code_point == kHangulOYae) Flush(form, pending, result);
    const auto count =
        utf8proc_decompose_char(static_cast<int32_t>(code_point), parts.data(),
                                parts.size(), options, nullptr);
    pending.insert(pending.end(), parts.begin(), parts.begin() + count);
  }
  Flush(form, pending, result);
  text = std::move(result);
  return absl::OkStatus();
}

absl::Status Apply(const PrependText& stage, std::string& text) {
  if (!text.empty()) text.insert(0, stage.prefix);
  return absl::OkStatus();
}

absl::Status Apply(const ReplaceText& stage, std::string& text) {
  std::vector<std::string_view> matches;
  QUIRE_RETURN_IF_ERROR(stage.pattern.FindAll(text, matches));
  std::string result;
  size_t done = 0;
  for (const std::string_view match : matches) {
    const size_t start = match.data() - text.data();
    result.append(text, done, start - done).append(stage.replacement);
    done = start + match.size();
  }
  text = std::move(result.append(text, done));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> Normalize(std::span<const NormalizerStage> stages,
                                      std::string_view text) {
  std::string result(text);
  for (const NormalizerStage& stage : stages) {
    QUIRE_RETURN_IF_ERROR(std::visit(
        [&](const auto& chosen) { return Apply(chosen, result); }, stage));
    if (result.size() > kMaxGrowth * text.size()) {
      return InvalidArgument("the tokenizer's normalizer makes the text over ",
                             kMaxGrowth, " times longer");
    }
  }
  return result;
}

}  // namespace quire
