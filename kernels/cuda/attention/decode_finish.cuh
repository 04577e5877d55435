// How a decode worker ends its part of a unit: it posts its result to the
// worker that began the unit, or, being that worker, merges and writes the
// output.

#ifndef QUIRE_KERNELS_CUDA_ATTENTION_DECODE_FINISH_CUH_
#define QUIRE_KERNELS_CUDA_ATTENTION_DECODE_FINISH_CUH_

#include <algorithm>

#include "common/integer_math.h"
#include "kernels/cuda/attention/decode.h"
#include "kernels/cuda/attention/mailbox.cuh"
#include "kernels/cuda/attention/warp_attention.cuh"

namespace quire::cuda::attention {

inline constexpr int kDecodeWarps = kMaxUnitRows / kWarpRows;
inline constexpr int kDecodeThreads = kDecodeWarps * kWarpSize;

struct UnitPart {
  SequenceSpan span;
  int kv_head = 0;
  int first_row = 0;
  Letter* mailbox = nullptr;  // This worker's. The senders' come next.
  bool began_unit = false;
  int num_senders = 0;
};

// For warps that each have rows of their own. A thread exchanges letters with
// the same thread of other workers.
template <int kDim>
__device__ __forceinline__ void FinishInRegisters(const Problem& problem,
                                                  const UnitPart& part,
                                                  WarpAttention<kDim>& warp) {
  constexpr int kLetters = kDim / 8;  // For each thread; rows alternate.
  const int first_row = part.first_row + threadIdx.x / kWarpSize * kWarpRows;
  if (first_row >= problem.geometry.NumRows(part.span)) return;
  Letter* boxes = part.mailbox + threadIdx.x;
  float* peak = warp.softmax.peak;
  const auto values = [&](int letter) {
    return &warp.out[letter / 2 * 8 + letter % 2 * 2];
  };
  if (!part.began_unit) {
    const float sums[2] = {warp.softmax.RowSum(0), warp.softmax.RowSum(1)};
#pragma unroll
    for (int i = 0; i < kLetters; ++i) {
      const float* out = values(i);
      Post(boxes + i * kDecodeThreads,
           Seal({peak[i % 2], sums[i % 2], {out[0], out[1], out[4], out[5]}}));
    }
    return;
  }
  for (int sender = 0; sender < part.num_senders; ++sender) {
    boxes += kLetters * kDecodeThreads;
    Partial others[kLetters][1];
    Collect<0, kDecodeThreads>(boxes, 1, kLetters, others);
    float own_weights[2];
    float weights[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = fmaxf(peak[half], others[half][0].peak);
      own_weights[half] = Exp2(peak[half] - top);
      weights[half] = Exp2(others[half][0].peak - top);
      peak[half] = top;
      // Four lanes share a row's sum.
      warp.softmax.sum[half] =
          warp.softmax.sum[half] * own_weights[half] + weights[half] / 4;
    }
    ScaleRows(warp.out, own_weights);
#pragma unroll
    for (int i = 0; i < kLetters; ++i) {
      const float4& other = others[i][0].out;
      float* out = values(i);
      out[0] += other.x * weights[i % 2];
      out[1] += other.y * weights[i % 2];
      out[4] += other.z * weights[i % 2];
      out[5] += other.w * weights[i % 2];
    }
  }
  warp.Store(problem, part.span, part.kv_head, first_row);
}

// For warps that share rows. Their results meet in shared memory, and are dealt
// out again in items of four channels of one row.
template <int kDim, int kRows>
struct SharedFinisher {
  static constexpr int kKeyWarps = kMaxUnitRows / kRows;
  // As many at a time as a stage can hold.
  static constexpr int kChannels = std::min(kDim, 128);
  static constexpr int kRowItems = kChannels / 4;

  __device__ __forceinline__ void Finish(
      const WarpAttention<kDim>& warp) const {
    const int num_rows =
        min(problem.geometry.NumRows(part.span) - part.first_row, kRows);
    const int end = num_rows * kRowItems;
#pragma unroll
    for (int channel = 0; channel < kDim; channel += kChannels) {
      __syncthreads();
      Stash(warp, channel, num_rows);
      __syncthreads();
      if (kDim == 128 && end > 2 * kDecodeThreads) {
        Deliver<4, 3>(channel, threadIdx.x, end);
        continue;
      }
#pragma unroll 1
      for (int item = threadIdx.x; item < end; item += kDecodeThreads) {
        Deliver<1, (kDim > 128 ? 3 : 9)>(channel, item, end);
      }
    }
    __syncthreads();
  }

  static constexpr int StashAt(unsigned row, int channel) {
    return row * kChannels + (channel ^ (row % 4 * 8));
  }

  __device__ __forceinline__ void Stash(const WarpAttention<kDim>& warp,
                                        int first_channel, int num_rows) const {
    const int index = threadIdx.x / kWarpSize;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = index / kKeyWarps * kWarpRows + LaneRow(half);
      const int stash_row = index % kKeyWarps * kRows + row;
      const float sum = warp.softmax.RowSum(half);
      if (row >= num_rows) continue;
      if (Lane() % 4 == 0) totals[stash_row] = {warp.softmax.peak[half], sum};
#pragma unroll
      for (int channel = 0; channel < kChannels; channel += 8) {
        const float* pair = &warp.out[(first_channel + channel) / 2 + 2 * half];
        float* at = &stash[StashAt(stash_row, channel % 32 + Lane() % 4 * 2)];
        *reinterpret_cast<float2*>(at + channel / 32 * 32) = {pair[0], pair[1]};
      }
    }
  }

  __device__ __forceinline__ Partial Unstash(unsigned item) const {
    const unsigned row = item / kRowItems;
    const float* out = &stash[StashAt(row, item % kRowItems * 4)];
    Partial parts[kKeyWarps];
#pragma unroll
    for (int i = 0; i < kKeyWarps; ++i) {
      parts[i].peak = totals[i * kRows + row].x;
      parts[i].sum = totals[i * kRows + row].y;
      parts[i].out =
          *reinterpret_cast<const float4*>(out + i * kRows * kChannels);
    }
    Partial merged;
    merged.Merge(parts);
    return merged;
  }

  __device__ __forceinline__ void Store(int first_channel, unsigned item,
                                        const Partial& partial) const {
    const float4 out = partial.Normalized();
    Element* row = problem.out +
                   problem.geometry.RowOffset(part.span, part.kv_head,
                                              part.first_row + item / kRowItems,
                                              problem.out_stride);
    reinterpret_cast<uint2*>(row + first_channel)[item % kRowItems] = {
        PackPair(out.x, out.y), PackPair(out.z, out.w)};
  }

  // Handles up to kItems items, and asks for kSenders letters of each at once.
  template <int kItems, int kSenders>
  __device__ __forceinline__ void Deliver(int first_channel, int first_item,
                                          int end) const {
    constexpr int kLetters = kRows * kDim / 4;
    const int count =
        kItems == 1 ? 1 : CeilDiv(end - first_item, kDecodeThreads);
    Letter* box = part.mailbox + first_channel / 4 * kRows + first_item;
    Partial partials[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      partials[i] = Unstash(first_item + i * kDecodeThreads);
    }
    if (!part.began_unit) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        if (i < count) Post(box + i * kDecodeThreads, Seal(partials[i]));
      }
      return;
    }
    for (int sender = 0; sender < part.num_senders; sender += kSenders) {
      Partial others[kItems][kSenders];
      Collect<kLetters, kDecodeThreads>(box + (sender + 1) * kLetters,
                                        part.num_senders - sender, count,
                                        others);
#pragma unroll
      for (int i = 0; i < kItems; ++i) partials[i].Merge(others[i]);
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i < count) {
        Store(first_channel, first_item + i * kDecodeThreads, partials[i]);
      }
    }
  }

  const Problem& problem;
  const UnitPart& part;
  float2* totals;  // [kKeyWarps, kRows]; the peak and the sum
  float* stash;    // [kKeyWarps, kRows, kChannels]
};

}  // namespace quire::cuda::attention

#endif  // QUIRE_KERNELS_CUDA_ATTENTION_DECODE_FINISH_CUH_
