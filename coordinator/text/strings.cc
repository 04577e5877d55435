#include "coordinator/text/strings.h"

#include <algorithm>
#include <cstring>

#include "coordinator/text/utf8.h"

namespace quire {

bool IsUnicodeSpace(char32_t c) {
  if (c < 0x80) return c == ' ' || (c >= '\t' && c <= '\r');
  return c == 0x85 || c == 0xA0 || c == 0x1680 ||
         (c >= 0x2000 && c <= 0x200A) || c == 0x2028 || c == 0x2029 ||
         c == 0x202F || c == 0x205F || c == 0x3000;
}

bool IsPythonSpace(char32_t c) {
  return IsUnicodeSpace(c) || (c >= 0x1C && c <= 0x1F);
}

char32_t PopLastCodePoint(std::string_view& text) {
  size_t start = text.size() - 1;
  while (start > 0 && IsUtf8Continuation(text[start])) --start;
  std::string_view last = text.substr(start);
  text = text.substr(0, start);
  return PopCodePoint(last);
}

std::string_view TrimStart(std::string_view text, CharacterTest drop) {
  std::string_view rest = text;
  while (!rest.empty() && drop(PopCodePoint(rest))) text = rest;
  return text;
}

std::string_view TrimEnd(std::string_view text, CharacterTest drop) {
  std::string_view rest = text;
  while (!rest.empty() && drop(PopLastCodePoint(rest))) text = rest;
  return text;
}

std::string_view Trim(std::string_view text) {
  return TrimEnd(TrimStart(text));
}

size_t Find(std::string_view text, std::string_view needle, size_t from) {
  // Short needles cannot make the naive search slow.
  if (needle.size() <= 16 || from >= text.size()) {
    return text.find(needle, from);
  }
  const void* found = memmem(text.data() + from, text.size() - from,
                             needle.data(), needle.size());
  if (found == nullptr) return std::string_view::npos;
  return static_cast<const char*>(found) - text.data();
}

std::string ReplaceAll(std::string_view text, std::string_view from,
                       std::string_view to) {
  std::string result;
  for (size_t at = Find(text, from); at != std::string_view::npos;
       at = Find(text, from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

size_t PartialMarkerLength(std::string_view text, std::string_view marker) {
  size_t length = std::min(text.size(), marker.size() - 1);
  while (length > 0 && !text.ends_with(marker.substr(0, length))) --length;
  return length;
}

std::string Excerpt(std::string_view text) {
  constexpr size_t kMaxBytes = 200;
  if (text.size() <= kMaxBytes) return RepairUtf8(text);
  text = text.substr(0, kMaxBytes);
  text.remove_suffix(IncompleteUtf8Suffix(text));
  return RepairUtf8(text) + "...";
}

std::string_view WithoutByteOrderMark(std::string_view text) {
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  return text.substr(text.starts_with(kMark) ? kMark.size() : 0);
}

}  // namespace quire
