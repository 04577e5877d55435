// What the Hopper matrix kernel does with a finished tile.
//
// A warp has 16 rows of the weight. Lane l holds as sums[4 * j + 2 * h + t] the
// product of row l / 4 + 8 * h and token 8 * j + 2 * (l % 4) + t.

#ifndef QUIRE_KERNELS_CUDA_LAYERS_MATMUL_EPILOGUES_CUH_
#define QUIRE_KERNELS_CUDA_LAYERS_MATMUL_EPILOGUES_CUH_

#include <cstdint>

#include "kernels/cuda/device/hopper.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/layers/gate.cuh"
#include "kernels/cuda/layers/heads.cuh"
#include "kernels/cuda/layers/matmul_plan.h"
#include "kernels/cuda/layers/octet.cuh"

namespace quire::cuda {

// One block's unit of work.
struct MatmulTile {
  int first_row;
  int first_token;
  int split;
  // The stages of the sum that are this split's.
  int first_step;
  int end_step;
};

// Shared memory that the other blocks of a cluster send to.
struct Exchange {
  float* parts;      // [splits, slots, exchange_stride]
  uint32_t barrier;  // Counts the bytes that have come.
};

// Writes the tile to a matrix, with or without the gated activation.
class StoreEpilogue {
 public:
  static constexpr bool kInCluster = false;

  struct Args {
    Matrix out;
    const float* bias = nullptr;
    // If so, the halves of a warp's rows are the gate and up of 8 channels.
    bool gated = false;
    GateFunction gate;
  };

  __device__ __forceinline__ StoreEpilogue(const Args& args,
                                           const MatmulPlan& plan,
                                           const MatmulTile& tile,
                                           const Exchange& /*exchange*/)
      : args_(args), first_token_(tile.first_token), split_(tile.split) {
    const int row = threadIdx.x / kWarpSize * kWarpRows;
    channel_ = (tile.first_row + row) >> (args.gated ? 1 : 0);
    if (row >= plan.tile_rows) channel_ = args.out.cols;
  }

  template <int kSums>
  __device__ __forceinline__ void Finish(float (&sums)[kSums]) const {
    if (channel_ >= args_.out.cols) return;
    if (args_.bias != nullptr) AddBias(sums);
    if (args_.gated) {
      StoreGated(sums);
    } else if (args_.out.dtype == DType::kFloat32) {
      StoreFloats(sums);
    } else {
      StoreRounded(sums);
    }
  }

 private:
  __device__ __forceinline__ static int Quad() {
    return threadIdx.x % kWarpSize / 4;
  }
  __device__ __forceinline__ static int Pair() { return threadIdx.x % 4 * 2; }

  // Trades two tokens of one channel for two channels of one token.
  __device__ __forceinline__ static uint32_t Transpose(float low, float high) {
    uint32_t pair = PackPair(low, high);
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
  }

  template <int kSums>
  __device__ __forceinline__ void AddBias(float (&sums)[kSums]) const {
    const float* bias = args_.bias + channel_ + Quad();
    const float halves[] = {bias[0], bias[args_.gated ? args_.out.cols : 8]};
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] += halves[i / 2 % 2];
  }

  template <int kSums>
  __device__ __forceinline__ void StoreFloats(float (&sums)[kSums]) const {
    const Matrix& matrix = args_.out;
    const int token = first_token_ + Pair();
    const int left = matrix.rows - token;
    float* out =
        matrix.Row<float>(split_ * matrix.rows + token) + channel_ + Quad();
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        if (2 * i + t < left) {
          out[0] = sums[i + t];
          out[8] = sums[i + t + 2];
        }
        out += (t == 0 ? 1 : 7) * matrix.stride;
      }
    }
  }

  template <int kSums>
  __device__ __forceinline__ void StoreRounded(float (&sums)[kSums]) const {
    const int token = first_token_ + Quad();
    const int left = args_.out.rows - token;
    // Neighbouring lanes swap a pair, so that a quad fills a 32-byte sector.
    const bool odd = threadIdx.x % 2 != 0;
    uint16_t* out =
        args_.out.Row<uint16_t>(token) + channel_ + Pair() + (odd ? 6 : 0);
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const uint32_t low = Transpose(sums[i], sums[i + 1]);
      const uint32_t high = Transpose(sums[i + 2], sums[i + 3]);
      const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
      if (2 * i < left) {
        *reinterpret_cast<uint2*>(out) = {odd ? other : low,
                                          odd ? high : other};
      }
      out += 8 * args_.out.stride;
    }
  }

  template <int kSums>
  __device__ __forceinline__ void StoreGated(float (&sums)[kSums]) const {
    const int token = first_token_ + Quad();
    const int left = args_.out.rows - token;
    uint16_t* out = args_.out.Row<uint16_t>(token) + channel_ + Pair();
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const uint32_t pair = Transpose(args_.gate(sums[i], sums[i + 2]),
                                      args_.gate(sums[i + 1], sums[i + 3]));
      if (2 * i < left) *reinterpret_cast<uint32_t*>(out) = pair;
      out += 8 * args_.out.stride;
    }
  }

  const Args& args_;
  int first_token_;
  int split_;
  int channel_;  // The warp's first.
};

// The tile is a head, and its splits are a cluster. Block t % splits gathers
// the parts of token t, and then normalises, rotates and stores it.
class HeadsEpilogue {
 public:
  static constexpr bool kInCluster = true;

  struct Args {
    QkNormRopeStoreArgs heads;
    const float* bias = nullptr;
  };

  // Starts the loads that would otherwise follow the last product.
  __device__ __forceinline__ HeadsEpilogue(const Args& args,
                                           const MatmulPlan& plan,
                                           const MatmulTile& tile,
                                           const Exchange& exchange)
      : args_(args.heads),
        plan_(plan),
        exchange_(exchange),
        split_(tile.split),
        channel_(threadIdx.x * kOctet % plan.tile_rows),
        first_slot_(threadIdx.x * kOctet / plan.tile_rows) {
    split_bits_ = __ffs(plan.splits) - 1;
    if (threadIdx.x == 0) {
      const int own =
          (args_.qkv.rows + plan.splits - 1 - split_) >> split_bits_;
      BarrierArriveExpecting(exchange.barrier,
                             own * plan.splits * plan.tile_rows * 4);
    }
    role_.Load(args_, tile.first_row + channel_);
    if (args.bias != nullptr) {
      bias_ = LoadOctet(args.bias + tile.first_row + channel_);
    }
    WaitForEarlierKernels();
    LoadRotation(first_slot_);
  }

  template <int kSums>
  __device__ __forceinline__ void Finish(float (&sums)[kSums]) {
    // Two threads a channel make 16 groups of lanes, whatever the head size.
    constexpr int kSlotsAtOnce = 16;
    const int slots = 2 * kSums >> split_bits_;
    Scatter(sums, slots);
    BarrierWait(exchange_.barrier, 0);
#pragma unroll 1
    for (int slot = first_slot_;; slot += kSlotsAtOnce) {
      const bool real = Token(slot) < args_.qkv.rows;
      if (!__any_sync(kAllLanes, real)) break;
      if (slot != first_slot_) LoadRotation(slot);
      Octet values = bias_;
      for (int part = 0; real && part < plan_.splits; ++part) {
        values += LoadOctet(exchange_.parts + channel_ +
                            (part * slots + slot) * plan_.exchange_stride());
      }
      rotation_.Finish(args_, role_, values, real);
    }
  }

 private:
  __device__ __forceinline__ int Token(int slot) const {
    return (slot << split_bits_) + split_;
  }

  __device__ __forceinline__ void LoadRotation(int slot) {
    rotation_.Load(args_, min(Token(slot), args_.qkv.rows - 1), channel_);
  }

  template <int kSums>
  __device__ __forceinline__ void Scatter(const float (&sums)[kSums],
                                          int slots) const {
    const int row =
        threadIdx.x / kWarpSize * kWarpRows + threadIdx.x % kWarpSize / 4;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int token = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (token >= args_.qkv.rows) continue;
      const int slot = split_ * slots + (token >> split_bits_);
      const uint32_t owner = token & (plan_.splits - 1);
      const uint32_t address =
          SharedAddress(exchange_.parts + slot * plan_.exchange_stride() + row +
                        i / 2 % 2 * 8);
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, "
          "[%2];" ::"r"(PeerAddress(address, owner)),
          "r"(__float_as_uint(sums[i])),
          "r"(PeerAddress(exchange_.barrier, owner))
          : "memory");
    }
  }

  const QkNormRopeStoreArgs& args_;
  const MatmulPlan& plan_;
  Exchange exchange_;
  int split_;
  int split_bits_;
  int channel_;
  int first_slot_;
  HeadRole role_;
  Octet bias_;
  TokenRotation rotation_;
};

}  // namespace quire::cuda

#endif  // QUIRE_KERNELS_CUDA_LAYERS_MATMUL_EPILOGUES_CUH_
