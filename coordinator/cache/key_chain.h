// Names the contents of a sequence's KV blocks.

#ifndef QUIRE_COORDINATOR_CACHE_KEY_CHAIN_H_
#define QUIRE_COORDINATOR_CACHE_KEY_CHAIN_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace quire {

// A SHA-256 digest of a block's tokens and of everything before them.
using BlockKey = std::array<uint8_t, 32>;

class KeyChain {
 public:
  // Sequences share blocks only if all arguments are equal. The base model's
  // `adapter_digest` is empty. The placeholders of virtual tokens are not
  // hashed, so every prompt shares their blocks.
  KeyChain(std::string_view adapter_digest, std::string_view salt,
           int32_t num_virtual_tokens = 0);
  KeyChain() : KeyChain({}, {}) {}

  // Adds a key for each whole block of `tokens` that has none yet. `tokens`
  // starts at the beginning of the sequence.
  void Extend(std::span<const int32_t> tokens, int32_t block_size);

  std::span<const BlockKey> keys() const { return keys_; }

 private:
  BlockKey root_;
  size_t num_virtual_tokens_;
  std::vector<BlockKey> keys_;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_CACHE_KEY_CHAIN_H_
