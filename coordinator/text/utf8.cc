#include "coordinator/text/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>

namespace quire {
namespace {

struct Sequence {
  size_t length = 1;    // Bytes that could begin a character; at least one.
  size_t expected = 0;  // Bytes that the character needs; 0 if none begins so.

  bool valid() const { return length == expected; }
};

// Table 3-7 of the Unicode standard, "Well-Formed UTF-8 Byte Sequences".
Sequence FirstSequence(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {.expected = 1};
  if (lead < 0xC2 || lead > 0xF4) return {};
  Sequence sequence{.expected = 2};
  if (lead >= 0xE0) sequence.expected = lead >= 0xF0 ? 4 : 3;
  uint8_t low = 0x80;
  uint8_t high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xF4) high = 0x8F;
  while (sequence.length < std::min(sequence.expected, bytes.size())) {
    const auto byte = static_cast<uint8_t>(bytes[sequence.length]);
    if (byte < low || byte > high) break;
    low = 0x80;
    high = 0xBF;
    ++sequence.length;
  }
  return sequence;
}

size_t ValidPrefix(std::string_view bytes) {
  size_t end = 0;
  while (end < bytes.size()) {
    const Sequence sequence = FirstSequence(bytes.substr(end));
    if (!sequence.valid()) break;
    end += sequence.length;
  }
  return end;
}

}  // namespace

bool IsValidUtf8(std::string_view bytes) {
  return ValidPrefix(bytes) == bytes.size();
}

std::string RepairUtf8(std::string_view bytes) {
  std::string text;
  while (true) {
    const size_t valid = ValidPrefix(bytes);
    text += bytes.substr(0, valid);
    bytes.remove_prefix(valid);
    if (bytes.empty()) return text;
    text += kReplacementCharacter;
    bytes.remove_prefix(FirstSequence(bytes).length);
  }
}

size_t IncompleteUtf8Suffix(std::string_view bytes) {
  for (size_t size = 1; size <= std::min<size_t>(3, bytes.size()); ++size) {
    const Sequence sequence = FirstSequence(bytes.substr(bytes.size() - size));
    if (sequence.length == size && sequence.expected > size) return size;
  }
  return 0;
}

char32_t PopCodePoint(std::string_view& text) {
  const Sequence sequence = FirstSequence(text);
  char32_t code_point = static_cast<uint8_t>(text[0]);
  if (sequence.length > 1) code_point &= 0x7FU >> sequence.length;
  for (size_t i = 1; i < sequence.length; ++i) {
    code_point = code_point << 6U | (static_cast<uint8_t>(text[i]) & 0x3FU);
  }
  text.remove_prefix(sequence.length);
  return sequence.valid() ? code_point : U'\uFFFD';
}

void AppendCodePoint(char32_t code_point, std::string& text) {
  std::array<uint8_t, 4> bytes{};
  const auto size =
      utf8proc_encode_char(static_cast<int32_t>(code_point), bytes.data());
  text.append(bytes.begin(), bytes.begin() + size);
}

size_t CountCodePoints(std::string_view text) {
  return text.size() - std::ranges::count_if(text, IsUtf8Continuation);
}

}  // namespace quire
