// Finds added tokens, such as <|im_start|>, which are never split or merged.

#ifndef QUIRE_COORDINATOR_TEXT_ADDED_TOKENS_H_
#define QUIRE_COORDINATOR_TEXT_ADDED_TOKENS_H_

#include <bitset>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace quire {

struct AddedToken {
  int32_t id = -1;
  bool single_word = false;  // Matches only between word boundaries.
  bool strip_left = false;   // Swallows the whitespace before it.
  bool strip_right = false;
};

// One added token, or with a negative id the text between two.
struct TextSegment {
  std::string_view text;
  int32_t id = -1;
};

class AddedTokenMatcher {
 public:
  void Add(std::string_view content, AddedToken token);

  // The leftmost match wins, and then the longest. `text` is valid UTF-8.
  std::vector<TextSegment> Split(std::string_view text) const;

 private:
  // The token that `text` begins with and its length, which is 0 for none.
  std::pair<AddedToken, size_t> LongestPrefix(std::string_view text) const;

  // A trie. An edge's key is its parent node times 256 plus its byte.
  absl::flat_hash_map<uint64_t, uint32_t> edges_;
  std::vector<AddedToken> nodes_{1};
  std::bitset<256> first_bytes_;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_ADDED_TOKENS_H_
