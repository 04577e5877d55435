#include "coordinator/text/added_tokens.h"

#include <utf8proc.h>

#include <algorithm>

#include "coordinator/text/strings.h"
#include "coordinator/text/utf8.h"

namespace quire {
namespace {

uint64_t EdgeKey(uint32_t node, char byte) {
  return (uint64_t{node} * 256) + static_cast<uint8_t>(byte);
}

bool IsWordCharacter(char32_t c) {
  const auto category = utf8proc_category(static_cast<int32_t>(c));
  // The range holds the letters, the marks, and decimal and letter numbers.
  return (category >= UTF8PROC_CATEGORY_LU &&
          category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC || c == 0x200C || c == 0x200D;
}

bool TouchesWord(std::string_view before, std::string_view after) {
  return (!before.empty() && IsWordCharacter(PopLastCodePoint(before))) ||
         (!after.empty() && IsWordCharacter(PopCodePoint(after)));
}

}  // namespace

void AddedTokenMatcher::Add(std::string_view content, AddedToken token) {
  if (content.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(content[0]));
  uint32_t node = 0;
  for (const char byte : content) {
    const auto [edge, added] =
        edges_.try_emplace(EdgeKey(node, byte), nodes_.size());
    if (added) nodes_.emplace_back();
    node = edge->second;
  }
  nodes_[node] = token;
}

std::pair<AddedToken, size_t> AddedTokenMatcher::LongestPrefix(
    std::string_view text) const {
  std::pair<AddedToken, size_t> longest;
  uint32_t node = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto edge = edges_.find(EdgeKey(node, text[i]));
    if (edge == edges_.end()) break;
    node = edge->second;
    if (nodes_[node].id >= 0) longest = {nodes_[node], i + 1};
  }
  return longest;
}

std::vector<TextSegment> AddedTokenMatcher::Split(std::string_view text) const {
  std::vector<TextSegment> segments;
  size_t done = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (!first_bytes_[static_cast<uint8_t>(text[at])]) continue;
    const auto [token, length] = LongestPrefix(text.substr(at));
    if (length == 0) continue;
    const size_t start = at;
    const std::string_view after = text.substr(start + length);
    at += length - 1;
    if (token.single_word && TouchesWord(text.substr(0, start), after))
      continue;

    // The previous token may have swallowed whitespace up to or past this one.
    std::string_view gap = text.substr(done, start - std::min(done, start));
    if (token.strip_left) gap = TrimEnd(gap, IsUnicodeSpace);
    if (!gap.empty()) segments.push_back({.text = gap});
    segments.push_back({.id = token.id});
    done = std::max(done, start + length);
    if (token.strip_right) {
      done = text.size() - TrimStart(text.substr(done), IsUnicodeSpace).size();
    }
  }
  if (done < text.size()) segments.push_back({.text = text.substr(done)});
  return segments;
}

}  // namespace quire
