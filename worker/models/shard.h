// Which part of a model one tensor-parallel rank holds.

#ifndef QUIRE_WORKER_MODELS_SHARD_H_
#define QUIRE_WORKER_MODELS_SHARD_H_

#include <algorithm>

#include "common/integer_math.h"

namespace quire {

// Indices [first, first + count) of an axis of `total`, followed in memory by
// zeros up to `width`.
struct Slice {
  int total = 0;
  int first = 0;
  int count = 0;
  int width = 0;

  static constexpr Slice Whole(int total) { return {total, 0, total, total}; }

  constexpr Slice Times(int factor) const {
    return {total * factor, first * factor, count * factor, width * factor};
  }
};

struct Shard {
  int rank = 0;
  int size = 1;

  // Equal widths that suit the GEMM kernels. The last ranks get the padding.
  constexpr Slice SplitPadded(int total) const {
    constexpr int kAlignment = 64;
    const int width = RoundUp(CeilDiv(total, size), kAlignment);
    const int first = std::min(rank * width, total);
    return {total, first, std::min(width, total - first), width};
  }

  // Whole heads, each on several ranks if there are more ranks than heads.
  constexpr Slice SplitHeads(int total) const {
    const int count = std::max(total / size, 1);
    return {total, rank * total / size, count, count};
  }
};

}  // namespace quire

#endif  // QUIRE_WORKER_MODELS_SHARD_H_
