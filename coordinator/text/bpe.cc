#include "coordinator/text/bpe.h"

#include <algorithm>
#include <functional>

#include "common/status.h"
#include "coordinator/text/byte_alphabet.h"
#include "coordinator/text/strings.h"
#include "coordinator/text/utf8.h"

namespace quire {
namespace {

uint64_t Pack(uint32_t high, uint32_t low) {
  return uint64_t{high} << 32U | low;
}

}  // namespace

struct Bpe::Workspace {
  // A linked list. A symbol that was merged into its left neighbour has no id.
  struct Symbol {
    int32_t id = kNoToken;
    int32_t previous = -1;
    int32_t next = -1;
    Merge with_next{.rank = UINT32_MAX, .id = kNoToken};
  };

  void Append(int32_t id) {
    const auto index = static_cast<int32_t>(symbols.size());
    if (index > 0) symbols.back().next = index;
    symbols.push_back({.id = id, .previous = index - 1});
  }

  std::vector<Symbol> symbols;
  std::vector<uint64_t> candidates;  // A min-heap of (rank, left symbol).
};

absl::Status Bpe::Init(const BpeSpec& spec) {
  byte_level_ = spec.byte_level;
  fuse_unknown_ = spec.fuse_unknown;
  ignore_merges_ = spec.ignore_merges;

  for (const auto& [spelling, id] : spec.vocabulary) {
    spellings_.insert(spellings_.end(), spelling.begin(), spelling.end());
  }
  ids_.reserve(spec.vocabulary.size());
  const char* next_spelling = spellings_.data();
  for (const auto& [spelling, id] : spec.vocabulary) {
    ids_[absl::string_view(next_spelling, spelling.size())] = id;
    next_spelling += spelling.size();
  }

  merges_.reserve(spec.merges.size());
  std::string joined;
  uint32_t rank = 0;
  for (const auto& [left, right] : spec.merges) {
    const int32_t left_id = Find(left);
    const int32_t right_id = Find(right);
    const int32_t id = Find(joined.assign(left).append(right));
    if (left_id == kNoToken || right_id == kNoToken || id == kNoToken) {
      return InvalidArgument("the merge of '", Excerpt(left), "' and '",
                             Excerpt(right),
                             "' needs a token that is not in the vocabulary");
    }
    merges_[Pack(left_id, right_id)] = {.rank = rank++, .id = id};
  }

  for (int byte = 0; byte < 256; ++byte) {
    const std::string text(1, static_cast<char>(byte));
    one_byte_symbols_[byte] = Find(byte_level_ ? SpellByteLevel(text) : text);
    fallback_bytes_[byte] =
        spec.byte_fallback ? Find(SpellFallbackByte(byte)) : kNoToken;
  }
  if (!spec.unknown_token.empty()) unknown_ = Find(spec.unknown_token);
  return absl::OkStatus();
}

int32_t Bpe::Find(std::string_view spelling) const {
  const auto found = ids_.find(ToAbsl(spelling));
  return found == ids_.end() ? kNoToken : found->second;
}

bool Bpe::AppendFallbackBytes(std::string_view character,
                              Workspace& work) const {
  const auto token = [&](uint8_t byte) { return fallback_bytes_[byte]; };
  const std::string bytes =
      byte_level_ ? SpellByteLevel(character) : std::string(character);
  if (std::ranges::find(bytes, kNoToken, token) != bytes.end()) return false;
  for (const char byte : bytes) work.Append(token(byte));
  return true;
}

void Bpe::StartSymbols(std::string_view word, Workspace& work) const {
  work.symbols.clear();
  bool after_unknown = false;
  while (!word.empty()) {
    size_t size = 1;
    while (!byte_level_ && size < word.size() &&
           IsUtf8Continuation(word[size])) {
      ++size;
    }
    const std::string_view character = word.substr(0, size);
    word.remove_prefix(size);
    const int32_t id =
        size == 1 ? one_byte_symbols_[static_cast<uint8_t>(character[0])]
                  : Find(character);
    if (id != kNoToken) {
      work.Append(id);
      after_unknown = false;
    } else if (!AppendFallbackBytes(character, work) && unknown_ != kNoToken) {
      if (!after_unknown || !fuse_unknown_) work.Append(unknown_);
      after_unknown = true;
    }
  }
}

void Bpe::MergeSymbols(Workspace& work) const {
  auto& symbols = work.symbols;
  auto& candidates = work.candidates;
  const auto propose = [&](int32_t index) {
    Workspace::Symbol& left = symbols[index];
    left.with_next.rank = UINT32_MAX;
    if (left.next < 0) return;
    const auto merge = merges_.find(Pack(left.id, symbols[left.next].id));
    if (merge == merges_.end()) return;
    left.with_next = merge->second;
    candidates.push_back(Pack(merge->second.rank, index));
    std::ranges::push_heap(candidates, std::greater());
  };
  for (int32_t i = 0; i < std::ssize(symbols); ++i) propose(i);
  while (!candidates.empty()) {
    std::ranges::pop_heap(candidates, std::greater());
    const uint64_t best = candidates.back();
    candidates.pop_back();
    const auto index = static_cast<int32_t>(best & UINT32_MAX);
    Workspace::Symbol& left = symbols[index];
    if (left.with_next.rank != best >> 32U) continue;  // Overtaken by a merge.
    left.id = left.with_next.id;
    left.next = std::exchange(symbols[left.next], {}).next;
    if (left.next >= 0) symbols[left.next].previous = index;
    if (left.previous >= 0) propose(left.previous);
    propose(index);
  }
}

void Bpe::Encode(std::span<const std::string_view> words,
                 std::vector<int32_t>& ids) const {
  Workspace work;
  for (const std::string_view word : words) {
    if (ignore_merges_) {
      const int32_t id = byte_level_ ? Find(SpellByteLevel(word)) : Find(word);
      if (id != kNoToken) {
        ids.push_back(id);
        continue;
      }
    }
    StartSymbols(word, work);
    MergeSymbols(work);
    for (const Workspace::Symbol& symbol : work.symbols) {
      if (symbol.id != kNoToken) ids.push_back(symbol.id);
    }
  }
}

}  // namespace quire
