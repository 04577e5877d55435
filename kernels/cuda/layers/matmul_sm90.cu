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
  // Narrow products are quicker than their latency, so alternate between sums.
  static constexpr int kChains = kTokens <= 16 ? 4 : kTokens <= 32 ? 2 : 1;
  static constexpr int kLoaderThreads = kLends ? kWarpgroupSize : 2 * kWarpSize;
  static constexpr int kThreads = kWarpgroups * kWarpgroupSize + kLoaderThreads;
};

struct Problem {
  CUtensorMap weight;
  CUtensorMap x;
  MatmulPlan plan;
  int steps;  // Stages in a whole sum.
  int row_tiles;
  int token_tiles;
  int tiles;

  __device__ __forceinline__ MatmulTile Tile(unsigned index) const {
    const unsigned splits = plan.splits;
    const unsigned split = index % splits;
    const unsigned band = index / splits / (kBandTiles * row_tiles);
    const unsigned in_band = index / splits % (kBandTiles * row_tiles);
    const unsigned width = min(kBandTiles, token_tiles - band * kBandTiles);
    const int row_tile = in_band / width;
    const int token_tile = band * kBandTiles + in_band % width;
    return {row_tile * plan.tile_rows, token_tile * plan.tile_tokens,
            static_cast<int>(split), static_cast<int>(split * steps / splits),
            static_cast<int>((split + 1) * steps / splits)};
  }
};

// A stage is the weight's panels, and then those of the tokens.
struct Ring {
  uint32_t base;
  uint32_t barriers;
  int weight_bytes;  // In a stage.
  int token_bytes;

  __device__ __forceinline__ uint32_t Weights(RingPosition at) const {
    return base + at.stage * (weight_bytes + token_bytes);
  }
  __device__ __forceinline__ uint32_t Tokens(RingPosition at) const {
    return Weights(at) + weight_bytes;
  }
  __device__ __forceinline__ uint32_t Full(RingPosition at) const {
    return barriers + at.stage * 16;
  }
  __device__ __forceinline__ uint32_t Empty(RingPosition at) const {
    return Full(at) + 8;
  }
};

// Calls load(tile, first panel, place in the ring) as each stage comes free.
template <typename Load>
__device__ __forceinline__ void FillRing(const Problem& problem,
                                         const Ring& ring, int bytes,
                                         const Load& load) {
  RingPosition at;
  for (int index = blockIdx.x; index < problem.tiles; index += gridDim.x) {
    const MatmulTile tile = problem.Tile(index);
#pragma unroll 1
    for (int step = tile.first_step; step < tile.end_step; ++step) {
      BarrierWait(ring.Empty(at), at.parity ^ 1);
      BarrierArriveExpecting(ring.Full(at), bytes);
      load(tile, step * problem.plan.panels, at);
      at.Advance(problem.plan.stages);
    }
  }
}

__device__ __forceinline__ void LoadWeights(const Problem& problem,
                                            const Ring& ring) {
  const Eviction eviction =
      problem.token_tiles == 1 ? Eviction::kFirst : Eviction::kNormal;
  FillRing(
      problem, ring, ring.weight_bytes,
      [&](const MatmulTile& tile, int panel, RingPosition at) {
        asm volatile(
            "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_"
            "tx::"
            "bytes.L2::cache_hint [%0], [%1, {0, 0, 0, %2, %3}], [%4], %5;" ::
                "r"(ring.Weights(at)),
            "l"(&problem.weight), "r"(tile.first_row / kWarpRows), "r"(panel),
            "r"(ring.Full(at)), "l"(static_cast<uint64_t>(eviction))
            : "memory");
      });
}

__device__ __forceinline__ void LoadTokens(const Problem& problem,
                                           const Ring& ring) {
  PrefetchTensorMap(problem.x);
  bool waited = false;
  FillRing(problem, ring, ring.token_bytes,
           [&](const MatmulTile& tile, int panel, RingPosition at) {
             if (!waited) WaitForEarlierKernels();
             waited = true;
             LoadTile3d(ring.Tokens(at), problem.x,
                        {0, tile.first_token, panel}, ring.Full(at));
           });
}

template <typename Form>
using Sums = float[Form::kChains][Form::kTokens / 2];

// `weights` and `tokens` are descriptors.
template <typename Form, int kPanels>
__device__ __forceinline__ void MultiplyStage(Sums<Form>& sums,
                                              uint64_t weights, uint64_t tokens,
                                              int tile_rows) {
  constexpr int kRow = kPanelRowBytes / 16;
  constexpr int kPieceTokens = Form::kTokens / Form::kPieces;
  using Pieces = float[Form::kPieces][kPieceTokens / 2];
#pragma unroll
  for (auto& chain : sums) PinRegisters(chain);
  WgmmaFence();
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
    for (int i = 0; i < kTileCols / 16; ++i) {
      auto& pieces = reinterpret_cast<Pieces&>(sums[i % Form::kChains]);
#pragma unroll
      for (int j = 0; j < Form::kPieces; ++j) {
        Wgmma(
            pieces[j], weights + panel * tile_rows * kRow + 2 * i,
            tokens + (panel * Form::kTokens + j * kPieceTokens) * kRow + 2 * i,
            true);
      }
    }
  }
  WgmmaCommit();
  WgmmaWait<0>();
#pragma unroll
  for (auto& chain : sums) PinRegisters(chain);
}

// Every store follows an input that was loaded after the wait for earlier
// kernels, so these warps need no wait of their own.
template <typename Form, typename Epilogue>
__device__ __forceinline__ void Multiply(const Problem& problem,
                                         const typename Epilogue::Args& args,
                                         const Ring& ring, int warpgroup,
                                         const Exchange& exchange) {
  constexpr int kMostPanels = MostPanels(Form::kTokens);
  const MatmulPlan& plan = problem.plan;
  RingPosition at;
  for (int index = blockIdx.x; index < problem.tiles; index += gridDim.x) {
    const MatmulTile tile = problem.Tile(index);
    Epilogue epilogue(args, plan, tile, exchange);
    Sums<Form> sums = {};
#pragma unroll 1
    for (int step = tile.first_step; step < tile.end_step; ++step) {
      const uint64_t weights = TileDescriptor(
          ring.Weights(at) + warpgroup * kWarpgroupRows * kPanelRowBytes);
      const uint64_t tokens = TileDescriptor(ring.Tokens(at));
      BarrierWait(ring.Full(at), at.parity);
      if (kMostPanels >= 4 && plan.panels == 4) {
        MultiplyStage<Form, 4>(sums, weights, tokens, plan.tile_rows);
      } else if (kMostPanels >= 2 && plan.panels == 2) {
        MultiplyStage<Form, 2>(sums, weights, tokens, plan.tile_rows);
      } else {
        MultiplyStage<Form, 1>(sums, weights, tokens, plan.tile_rows);
      }
      if (threadIdx.x % kWarpSize == 0) BarrierArrive(ring.Empty(at));
      at.Advance(plan.stages);
    }
#pragma unroll
    for (int chain = 1; chain < Form::kChains; ++chain) {
#pragma unroll
      for (int i = 0; i < Form::kTokens / 2; ++i) sums[0][i] += sums[chain][i];
    }
    epilogue.Finish(sums[0]);
  }
}

template <typename Form, typename Epilogue>
__global__ void __launch_bounds__(Form::kThreads, 1)
    MatmulKernel(const __grid_constant__ Problem problem,
                 const __grid_constant__ typename Epilogue::Args args) {
  extern __shared__ __align__(kTileAlignment) char shared[];
  const MatmulPlan& plan = problem.plan;
  auto* parts = reinterpret_cast<float*>(shared + plan.ring_bytes());
  const Exchange exchange{parts, SharedAddress(parts) + plan.exchange_bytes()};
  const Ring ring{.base = SharedAddress(shared),
                  .barriers = exchange.barrier + 8,
                  .weight_bytes = plan.panels * plan.tile_rows * kPanelRowBytes,
                  .token_bytes = plan.panels * Form::kTokens * kPanelRowBytes};
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const int multipliers = 4 * plan.warpgroups();

  AllowNextKernel();
  if (warp == multipliers) PrefetchTensorMap(problem.weight);
  if (const RingPosition at{.stage = static_cast<int>(threadIdx.x)};
      at.stage < plan.stages) {
    if (at.stage == 0) BarrierInit(exchange.barrier, 1);
    BarrierInit(ring.Full(at), 2);
    BarrierInit(ring.Empty(at), multipliers);
    FenceBarrierInit();
  }
  if constexpr (Epilogue::kInCluster) {
    ClusterArrive();
    ClusterWait();
  } else {
    __syncthreads();
  }

  if (warp < multipliers) {
    if constexpr (Form::kLends) GrowRegisters<160>();
    Multiply<Form, Epilogue>(problem, args, ring, warp / 4, exchange);
  } else {
    if constexpr (Form::kLends) ShrinkRegisters<32>();
    if (warp == multipliers) {
      if (ElectOne()) LoadWeights(problem, ring);
    } else if (warp == multipliers + 1) {
      if (ElectOne()) LoadTokens(problem, ring);
    }
  }
}

// Sees the weight as groups of two times eight rows. In a gated weight these
// are eight of the gate and the same eight of up, so that one thread gets both.
CUtensorMap MapWeight(CudaDevice& device, const Matrix& weight,
                      const MatmulPlan& plan, bool gated) {
  const int64_t row = weight.stride;
  return MapTensor(
      device, weight.data,
      {{.size = kTileCols, .tile = kTileCols},
       {.size = 8, .stride = row, .tile = 8},
       {.size = 2, .stride = (gated ? weight.rows / 2 : 8) * row, .tile = 2},
       {.size = weight.rows / kWarpRows,
        .stride = (gated ? 8 : kWarpRows) * row,
        .tile = plan.tile_rows / kWarpRows},
       {.size = weight.cols / kTileCols,
        .stride = kTileCols,
        .tile = plan.panels}});
}

CUtensorMap MapTokens(CudaDevice& device, const Matrix& x,
                      const MatmulPlan& plan) {
  return MapTensor(
      device, x.data,
      {{.size = kTileCols, .tile = kTileCols},
       {.size = x.rows, .stride = x.stride, .tile = plan.tile_tokens},
       {.size = x.cols / kTileCols, .stride = kTileCols, .tile = plan.panels}});
}

// Returns the kernel, and its threads that do not multiply.
template <typename Epilogue, size_t kIndex = 0>
auto KernelFor(const MatmulPlan& plan) {
  constexpr int kTokens = kTokenTiles[kIndex];
  constexpr int kMost =
      Epilogue::kInCluster ? kMaxFusedHeadTokens : kTokenTiles.back();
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
      Form<kTokens, (kTokens > kMaxTileRows || Epilogue::kInCluster) ? 2 : 3>;
  return std::pair(&MatmulKernel<Usual, Epilogue>, Usual::kLoaderThreads);
}

template <typename Epilogue>
void LaunchMatmul(CudaDevice& device, const MatmulPlan& plan, const Matrix& x,
                  const Matrix& weight, bool gated,
                  const typename Epilogue::Args& args) {
  Problem problem{.weight = MapWeight(device, weight, plan, gated),
                  .x = MapTokens(device, x, plan),
                  .plan = plan,
                  .steps = CeilDiv(x.cols, plan.panels * kTileCols),
                  .row_tiles = CeilDiv(weight.rows, plan.tile_rows),
                  .token_tiles = CeilDiv(x.rows, plan.tile_tokens)};
  problem.tiles = problem.row_tiles * problem.token_tiles * plan.splits;
  // The fewest blocks that need no more rounds, so that all end together.
  const int rounds =
      plan.fuse_heads ? 1 : CeilDiv(problem.tiles, device.traits().num_sms);
  const auto [kernel, loader_threads] = KernelFor<Epilogue>(plan);
  Launch(device, "Matmul", kernel,
         {.grid = dim3(CeilDiv(problem.tiles, rounds)),
          .block = dim3(plan.warpgroups() * kWarpgroupSize + loader_threads),
          .shared_bytes = plan.shared_bytes(),
          .cluster = dim3(plan.fuse_heads ? plan.splits : 1)},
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
