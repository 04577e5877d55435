// Checking and repairing UTF-8.

#ifndef QUIRE_COORDINATOR_TEXT_UTF8_H_
#define QUIRE_COORDINATOR_TEXT_UTF8_H_

#include <cstddef>
#include <string>
#include <string_view>

namespace quire {

inline constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

bool IsValidUtf8(std::string_view bytes);

// Replaces each maximal ill-formed sequence with U+FFFD, as Python and Rust do.
std::string RepairUtf8(std::string_view bytes);

// The length of the unfinished character that `bytes` ends with, from 0 to 3.
size_t IncompleteUtf8Suffix(std::string_view bytes);

// Removes the first character of `text`, which is not empty, and returns it.
// An ill-formed sequence reads as U+FFFD.
char32_t PopCodePoint(std::string_view& text);

void AppendCodePoint(char32_t code_point, std::string& text);

size_t CountCodePoints(std::string_view text);

inline bool IsUtf8Continuation(char byte) {
  return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U;
}

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_UTF8_H_
