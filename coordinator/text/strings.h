// String operations that the tokenizer and the templates share.

#ifndef QUIRE_COORDINATOR_TEXT_STRINGS_H_
#define QUIRE_COORDINATOR_TEXT_STRINGS_H_

#include <cstddef>
#include <string>
#include <string_view>

namespace quire {

// Unicode's White_Space property.
bool IsUnicodeSpace(char32_t c);
// Python's str.isspace, which also counts the four ASCII separators.
bool IsPythonSpace(char32_t c);

// Removes the last character of `text`, which is not empty, and returns it.
char32_t PopLastCodePoint(std::string_view& text);

using CharacterTest = bool (*)(char32_t);
std::string_view TrimStart(std::string_view text,
                           CharacterTest drop = IsPythonSpace);
std::string_view TrimEnd(std::string_view text,
                         CharacterTest drop = IsPythonSpace);
std::string_view Trim(std::string_view text);

// Like std::string_view::find, but never slower than linear.
size_t Find(std::string_view text, std::string_view needle, size_t from = 0);
inline bool Contains(std::string_view text, std::string_view needle) {
  return Find(text, needle) != std::string_view::npos;
}

// `from` is not empty.
std::string ReplaceAll(std::string_view text, std::string_view from,
                       std::string_view to);

// The length of the longest end of `text` that is a proper prefix of `marker`.
size_t PartialMarkerLength(std::string_view text, std::string_view marker);

// The start of `text`, cut at a character's edge, to quote in an error message.
std::string Excerpt(std::string_view text);

std::string_view WithoutByteOrderMark(std::string_view text);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_STRINGS_H_
