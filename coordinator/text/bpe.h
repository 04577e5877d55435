// Byte-pair encoding of single words.

#ifndef QUIRE_COORDINATOR_TEXT_BPE_H_
#define QUIRE_COORDINATOR_TEXT_BPE_H_

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"

namespace quire {

inline constexpr int32_t kNoToken = -1;

struct BpeSpec {
  std::vector<std::pair<std::string_view, int32_t>> vocabulary;
  std::vector<std::pair<std::string_view, std::string_view>>
      merges;                      // By rank.
  std::string_view unknown_token;  // If empty, unknown characters are dropped.
  bool byte_level = false;         // Symbols are bytes, not characters.
  bool byte_fallback = false;
  bool fuse_unknown = false;
  bool ignore_merges = false;  // A word in the vocabulary is taken whole.
};

class Bpe {
 public:
  // Copies what it needs from `spec`.
  absl::Status Init(const BpeSpec& spec);

  // Appends the tokens of each word, in O(n log n) for a word of n bytes.
  void Encode(std::span<const std::string_view> words,
              std::vector<int32_t>& ids) const;

  int32_t Find(std::string_view spelling) const;

 private:
  struct Merge {
    uint32_t rank;
    int32_t id;
  };
  struct Workspace;

  void StartSymbols(std::string_view word, Workspace& work) const;
  bool AppendFallbackBytes(std::string_view character, Workspace& work) const;
  void MergeSymbols(Workspace& work) const;

  std::vector<char> spellings_;  // Holds the keys of ids_.
  absl::flat_hash_map<absl::string_view, int32_t> ids_;
  absl::flat_hash_map<uint64_t, Merge> merges_;
  std::array<int32_t, 256> one_byte_symbols_{};
  std::array<int32_t, 256> fallback_bytes_{};
  int32_t unknown_ = kNoToken;
  bool byte_level_ = false;
  bool fuse_unknown_ = false;
  bool ignore_merges_ = false;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_BPE_H_
