// Attention for a few queries that share their keys, on the calling thread.
//
// A query folds its keys into a running softmax in chunks that start at fixed
// positions, so its bits depend on nothing but itself and the keys it sees.

#ifndef QUIRE_KERNELS_CPU_ATTENTION_KERNEL_H_
#define QUIRE_KERNELS_CPU_ATTENTION_KERNEL_H_

#include <cstdint>
#include <span>

#include "kernels/kv_cache.h"

namespace quire::cpu {

inline constexpr int kMaxTileQueries = 48;
inline constexpr int kChunkKeys = 64;

// One head of one token.
struct Query {
  const float* vector = nullptr;
  float* out = nullptr;
  int begin = 0;  // It sees the keys at [begin, end).
  int end = 0;
};

struct AttentionTile {
  std::span<const Query> queries;  // Neither `begin` nor `end` decreases.
  KvCache cache;
  const int32_t* blocks = nullptr;
  int kv_head = 0;
  float scale = 0;
  float* scratch = nullptr;  // [kChunkKeys, head_dim]
};

void Attend(const AttentionTile& tile);

}  // namespace quire::cpu

#endif  // QUIRE_KERNELS_CPU_ATTENTION_KERNEL_H_
