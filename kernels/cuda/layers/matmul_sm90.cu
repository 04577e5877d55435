// weight * x^T: the weight fills wgmma's 64-row side, so that few tokens waste
// little. Blocks are persistent. In each, one warp streams weights into a ring
// without waiting for earlier kernels, another adds the input, and up to three
// warpgroups multiply.

#include <algorithm>
#include <utility>

#include "common/integer_math.h"
#include "kernels/cuda/device/hopper.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/tensor_map.h"
#include "kernels/cuda/device/wgmma.cuh"
#include "kernels/cuda/layers/matmul.h"
#include "kernels/cuda/layers/matmul_epilogues.cuh"

namespace quire::cuda {
namespace {

// Tiles run through the weight this many token tiles at a time, so that the
// blocks at work share both operands in L2.
constexpr int kBandTiles = 8;

// A compiled form of the kernel: its tokens a tile, and its most warpgroups.
template <int kTileTokens, int kWarpgroups>
struct Form {
  static constexpr int kTokens = kTileTokens;
  // The largest tile fits only if the loaders lend their registers. Even then,
  // one instruction may name no more of them than the block started with.
  static constexpr bool kLends = kWarpgroups == 3 && kTokens > kMaxTileRows;
  static constexpr int kPieces = kLends ? 2 : 1;
  static constexpr int kLoaderThreads = kLends ? kWarpgroupSize : 2 * kWarpSize;
  static constexpr int kThreads = kWarpgroups * kWarpgroupSize + kLoaderThreads;
};

struct Problem {
  CUtensorMap weight;
  CUtensorMap x;
  MatmulPlan plan;
  int steps;      // Stages in a whole sum.
  int row_tiles;  // Counts a pair that multicasts as one, as does `tiles`.
  int token_tiles;
  int tiles;

  __device__ __forceinline__ int pairing() const {
    return plan.multicast ? 1 : 0;
  }
  __device__ __forceinline__ int first_tile() const {
    return blockIdx.x >> pairing();
  }
  __device__ __forceinline__ int tile_stride() const {
    return gridDim.x >> pairing();
  }

  __device__ __forceinline__ MatmulTile Tile(unsigned index) const {
    const unsigned splits = plan.splits;
    const unsigned split = index % splits;
    const unsigned band = index / splits / (kBandTiles * row_tiles);
    const unsigned in_band = index / splits % (kBandTiles * row_tiles);
    const unsigned width = min(kBandTiles, token_tiles - band * kBandTiles);
    const int row_tile =
        (in_band / width << pairing()) + (blockIdx.x & pairing());
    const int token_tile = band * kBandTiles + in_band % width;
    return {row_tile * plan.tile_rows, token_tile * plan.tile_tokens,
            static_cast<int>(split), static_cast<int>(split * steps / splits),
            static_cast<int>((split + 1) * steps / splits)};
  }
};

// A panel is the weight's rows and then the tokens, 64 terms of each.
struct Ring {
  uint32_t base;
  uint32_t barriers;
  int stage_bytes;

  __device__ __forceinline__ uint32_t Stage(RingPosition at) const {
    return base + at.stage * stage_bytes;
  }
  __device__ __forceinline__ uint32_t Full(RingPosition at) const {
    return barriers + at.stage * 16;
  }
  __device__ __forceinline__ uint32_t Empty(RingPosition at) const {
    return Full(at) + 8;
  }
};

__device__ __forceinline__ int4 WeightAt(const MatmulTile& tile, int panel) {
  return {panel * kTileCols, 0, 0, tile.first_row / kWarpRows};
}

__device__ __forceinline__ void LoadWeights(const Problem& problem,
                                            const Ring& ring) {
  const MatmulPlan& plan = problem.plan;
  const Eviction eviction =
      problem.token_tiles == 1 ? Eviction::kFirst : Eviction::kNormal;
  int prefetch_stages = plan.prefetch_stages;
  RingPosition at;
  for (int index = problem.first_tile(); index < problem.tiles;
       index += problem.tile_stride()) {
    const MatmulTile tile = problem.Tile(index);
#pragma unroll 1
    for (int step = tile.first_step; step < tile.end_step; ++step) {
      if (at.parity == 1 && prefetch_stages > 0) {
        const int end = min(step + prefetch_stages, tile.end_step);
#pragma unroll 1
        for (int i = step * plan.panels; i < end * plan.panels; ++i) {
          PrefetchTile4d(problem.weight, WeightAt(tile, i));
        }
        prefetch_stages = 0;
      }
      BarrierWait(ring.Empty(at), at.parity ^ 1);
      BarrierArriveExpecting(ring.Full(at),
                             plan.panels * plan.tile_rows * kPanelRowBytes);
#pragma unroll 1
      for (int i = 0; i < plan.panels; ++i) {
        LoadTile4d(ring.Stage(at) + i * plan.panel_bytes(), problem.weight,
                   WeightAt(tile, step * plan.panels + i), ring.Full(at),
                   eviction);
      }
      at.Advance(plan.stages);
    }
  }
  // The next projection's first loads now queue up behind our last.
  AllowNextKernel();
}

__device__ __forceinline__ void LoadTokens(const Problem& problem,
                                           const Ring& ring) {
  const MatmulPlan& plan = problem.plan;
  const int own_token = (blockIdx.x & problem.pairing()) * plan.tile_tokens / 2;
  const int offset = (plan.tile_rows + own_token) * kPanelRowBytes;
  PrefetchTensorMap(problem.x);
  RingPosition at;
  for (int index = problem.first_tile(); index < problem.tiles;
       index += problem.tile_stride()) {
    const MatmulTile tile = problem.Tile(index);
    const int token = tile.first_token + own_token;
    WaitForEarlierKernels();
#pragma unroll 1
    for (int step = tile.first_step; step < tile.end_step; ++step) {
      BarrierWait(ring.Empty(at), at.parity ^ 1);
      BarrierArriveExpecting(ring.Full(at),
                             plan.panels * plan.tile_tokens * kPanelRowBytes);
#pragma unroll 1
      for (int i = 0; i < plan.panels; ++i) {
        const uint32_t place = ring.Stage(at) + i * plan.panel_bytes() + offset;
        const int col = (step * plan.panels + i) * kTileCols;
        if (plan.multicast) {
          MulticastTile(place, problem.x, col, token, ring.Full(at), 0b11);
        } else {
          LoadTile(place, problem.x, col, token, ring.Full(at));
        }
      }
      at.Advance(plan.stages);
    }
  }
}

// Every store follows an input that was loaded after the wait for earlier
// kernels, so these warps need no wait of their own.
template <typename Form, typename Epilogue>
__device__ __forceinline__ void Multiply(const Problem& problem,
                                         const typename Epilogue::Args& args,
                                         const Ring& ring, int warpgroup,
                                         float* exchange) {
  constexpr int kPieceTokens = Form::kTokens / Form::kPieces;
  const MatmulPlan& plan = problem.plan;
  const int lane = threadIdx.x % kWarpSize;
  RingPosition at;
  for (int index = problem.first_tile(); index < problem.tiles;
       index += problem.tile_stride()) {
    const MatmulTile tile = problem.Tile(index);
    Epilogue epilogue(args, plan, tile, exchange);
    float sums[Form::kTokens / 2] = {};
    auto& pieces =
        reinterpret_cast<float (&)[Form::kPieces][kPieceTokens / 2]>(sums);
#pragma unroll 1
    for (int step = tile.first_step; step < tile.end_step; ++step) {
      uint64_t weights = TileDescriptor(
          ring.Stage(at) + warpgroup * kWarpgroupRows * kPanelRowBytes);
      uint64_t tokens =
          TileDescriptor(ring.Stage(at) + plan.tile_rows * kPanelRowBytes);
      BarrierWait(ring.Full(at), at.parity);
      PinRegisters(sums);
      int panel = 0;
#pragma unroll 1
      do {
        WgmmaFence();
#pragma unroll
        for (int i = 0; i < kTileCols / 16; ++i) {
#pragma unroll
          for (int j = 0; j < Form::kPieces; ++j) {
            Wgmma(pieces[j], weights + 2 * i,
                  tokens + 2 * i + j * kPieceTokens * kPanelRowBytes / 16,
                  true);
          }
        }
        WgmmaCommit();
        weights += plan.panel_bytes() / 16;
        tokens += plan.panel_bytes() / 16;
      } while (++panel < plan.panels);
      WgmmaWait<0>();
      PinRegisters(sums);
      if (plan.multicast) {
        if (lane < 2) BarrierArriveAtPeer(ring.Empty(at), lane);
      } else if (lane == 0) {
        BarrierArrive(ring.Empty(at));
      }
      at.Advance(plan.stages);
    }
    epilogue.Finish(sums);
  }
}

__device__ __forceinline__ void SyncCluster() {
  ClusterArrive();
  ClusterWait();
}

template <typename Form, typename Epilogue>
__global__ void __launch_bounds__(Form::kThreads, 1)
    MatmulKernel(const __grid_constant__ Problem problem,
                 const __grid_constant__ typename Epilogue::Args args) {
  extern __shared__ __align__(kTileAlignment) char shared[];
  const MatmulPlan& plan = problem.plan;
  auto* exchange = reinterpret_cast<float*>(shared + plan.ring_bytes());
  const Ring ring{.base = SharedAddress(shared),
                  .barriers = SharedAddress(exchange) + plan.exchange_bytes(),
                  .stage_bytes = plan.panels * plan.panel_bytes()};
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const int multipliers = 4 * plan.warpgroups();

  if (plan.early_successor) AllowNextKernel();
  if (warp == multipliers) PrefetchTensorMap(problem.weight);
  if (const RingPosition at{.stage = static_cast<int>(threadIdx.x)};
      at.stage < plan.stages) {
    BarrierInit(ring.Full(at), 2);
    BarrierInit(ring.Empty(at), multipliers << problem.pairing());
    FenceBarrierInit();
  }
  if (Epilogue::kSyncsCluster || plan.multicast) {
    SyncCluster();
  } else {
    __syncthreads();
  }

  // A block that multicasts must outlive its peer's signals to it.
  if (warp < multipliers) {
    if constexpr (Form::kLends) GrowRegisters<160>();
    Multiply<Form, Epilogue>(problem, args, ring, warp / 4, exchange);
    if (plan.multicast) SyncCluster();
  } else {
    if constexpr (Form::kLends) ShrinkRegisters<32>();
    if (warp == multipliers) {
      if (ElectOne()) LoadWeights(problem, ring);
    } else if (warp == multipliers + 1) {
      if (ElectOne()) LoadTokens(problem, ring);
    }
    __syncwarp();
    if (Epilogue::kSyncsCluster || plan.multicast) SyncCluster();
  }
}

// Sees the weight as groups of two times eight rows. In a gated weight these
// are eight of the gate and the same eight of up, so that one thread gets both.
CUtensorMap MapWeight(CudaDevice& device, const Matrix& weight, int tile_rows,
                      bool gated) {
  const int64_t row = weight.stride;
  return MapTensor(
      device, weight.data,
      {{.size = weight.cols, .tile = kTileCols},
       {.size = 8, .stride = row, .tile = 8},
       {.size = 2, .stride = (gated ? weight.rows / 2 : 8) * row, .tile = 2},
       {.size = weight.rows / kWarpRows,
        .stride = (gated ? 8 : kWarpRows) * row,
        .tile = tile_rows / kWarpRows}});
}

// Returns the kernel, and its threads that do not multiply.
template <typename Epilogue, size_t kIndex = 0>
auto KernelFor(const MatmulPlan& plan) {
  constexpr int kTokens = kTokenTiles[kIndex];
  constexpr int kMost =
      Epilogue::kSyncsCluster ? kMaxFusedHeadTokens : kTokenTiles.back();
  if constexpr (kTokens < kMost) {
    if (plan.tile_tokens > kTokens)
      return KernelFor<Epilogue, kIndex + 1>(plan);
  } else if constexpr (kTokens == kTokenTiles.back()) {
    using Largest = Form<kTokens, 3>;
    if (plan.warpgroups() == 3) {
      return std::pair(&MatmulKernel<Largest, Epilogue>,
                       Largest::kLoaderThreads);
    }
  }
  using Usual =
      Form<kTokens,
           (kTokens > kMaxTileRows || Epilogue::kSyncsCluster) ? 2 : 3>;
  return std::pair(&MatmulKernel<Usual, Epilogue>, Usual::kLoaderThreads);
}

template <typename Epilogue>
void LaunchMatmul(CudaDevice& device, const MatmulPlan& plan, const Matrix& x,
                  const Matrix& weight, bool gated,
                  const typename Epilogue::Args& args) {
  const int pair = plan.multicast ? 2 : 1;
  Problem problem{.weight = MapWeight(device, weight, plan.tile_rows, gated),
                  .x = MapMatrix(device, x, plan.tile_tokens / pair),
                  .plan = plan,
                  .steps = CeilDiv(x.cols, plan.panels * kTileCols),
                  .row_tiles = CeilDiv(weight.rows, plan.tile_rows * pair),
                  .token_tiles = CeilDiv(x.rows, plan.tile_tokens)};
  problem.tiles = problem.row_tiles * problem.token_tiles * plan.splits;
  // The fewest blocks that need no more rounds, so that all end together.
  const int rounds =
      plan.fuse_heads ? 1
                      : CeilDiv(problem.tiles, device.traits().num_sms / pair);
  const auto [kernel, loader_threads] = KernelFor<Epilogue>(plan);
  Launch(device, "Matmul", kernel,
         {.grid = dim3(CeilDiv(problem.tiles, rounds) * pair),
          .block = dim3(plan.warpgroups() * kWarpgroupSize + loader_threads),
          .shared_bytes = plan.shared_bytes(),
          .cluster = dim3(plan.fuse_heads ? plan.splits : pair)},
         problem, args);
}

}  // namespace

void Matmul(CudaDevice& device, const MatmulPlan& plan, const Matrix& x,
            const Linear& linear, const Matrix& out) {
  LaunchMatmul<StoreEpilogue>(device, plan, x, linear.weight, /*gated=*/false,
                              {.out = out, .bias = linear.bias});
}

void MatmulAndGate(CudaDevice& device, const MatmulPlan& plan,
                   const GatedLinearArgs& args) {
  LaunchMatmul<StoreEpilogue>(device, plan, args.x, args.gate_up.weight,
                              /*gated=*/true,
                              {.out = args.out,
                               .bias = args.gate_up.bias,
                               .gated = true,
                               .gate = GateFunction::For(args.activation)});
}

void MatmulAndStoreHeads(CudaDevice& device, const MatmulPlan& plan,
                         const Matrix& x, const Linear& linear,
                         const QkNormRopeStoreArgs& args) {
  LaunchMatmul<HeadsEpilogue>(device, plan, x, linear.weight, /*gated=*/false,
                              {.heads = args, .bias = linear.bias});
}

}  // namespace quire::cuda
