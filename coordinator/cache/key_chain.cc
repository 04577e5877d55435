#include "coordinator/cache/key_chain.h"

#include <glog/logging.h>
#include <openssl/evp.h>

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <memory>

namespace quire {
namespace {

using Bytes = std::span<const std::byte>;

// Fetching the algorithm or making a context costs more than hashing a block.
BlockKey Sha256(std::initializer_list<Bytes> parts) {
  static const EVP_MD* const kSha256 = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  thread_local const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)>
      kContext(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  CHECK(EVP_DigestInit_ex(kContext.get(), kSha256, nullptr));
  for (const Bytes part : parts) {
    CHECK(EVP_DigestUpdate(kContext.get(), part.data(), part.size()));
  }
  BlockKey key;
  CHECK(EVP_DigestFinal_ex(kContext.get(), key.data(), nullptr));
  return key;
}

// The leading sizes keep one field from posing as the other, and a root from
// posing as a block.
BlockKey RootKey(std::string_view adapter_digest, std::string_view salt) {
  const std::array<uint64_t, 2> sizes = {adapter_digest.size(), salt.size()};
  return Sha256({std::as_bytes(std::span(sizes)),
                 std::as_bytes(std::span(adapter_digest)),
                 std::as_bytes(std::span(salt))});
}

}  // namespace

KeyChain::KeyChain(std::string_view adapter_digest, std::string_view salt,
                   int32_t num_virtual_tokens)
    : root_(RootKey(adapter_digest, salt)),
      num_virtual_tokens_(num_virtual_tokens) {}

void KeyChain::Extend(std::span<const int32_t> tokens, int32_t block_size) {
  for (size_t i = keys_.size(); i < tokens.size() / block_size; ++i) {
    const BlockKey& parent = i == 0 ? root_ : keys_.back();
    const size_t end = (i + 1) * block_size;
    const size_t first = std::clamp(num_virtual_tokens_, end - block_size, end);
    keys_.push_back(
        Sha256({std::as_bytes(std::span(parent)),
                std::as_bytes(tokens.subspan(first, end - first))}));
  }
}

}  // namespace quire
