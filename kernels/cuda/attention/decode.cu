#include <algorithm>
#include <cstdint>

#include "common/integer_math.h"
#include "kernels/cuda/attention/async_copy.cuh"
#include "kernels/cuda/attention/decode.h"
#include "kernels/cuda/attention/mailbox.cuh"
#include "kernels/cuda/attention/warp_attention.cuh"
#include "kernels/cuda/device/launch.cuh"

namespace quire::cuda::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

// These read from L2: a kernel that starts early may find stale lines in L1.
__device__ __forceinline__ SequenceSpan LoadSpan(const SequenceSpan* span) {
  return {__ldcg(&span->slot), __ldcg(&span->first_token),
          __ldcg(&span->num_queries), __ldcg(&span->context)};
}

__device__ __forceinline__ TileRun LoadRun(const TileRun* run) {
  const int4 span = __ldcg(reinterpret_cast<const int4*>(run));
  const int4 rest = __ldcg(reinterpret_cast<const int4*>(run) + 1);
  return {{span.x, span.y, span.z, span.w}, rest.x, rest.y, rest.z, rest.w};
}

// Walks along a worker's run of tiles.
template <int kRows, int kKeys>
struct Cursor {
  __device__ Cursor(const Geometry& geometry, const TileRun& run)
      : span(run.span),
        tiles(TilesOf(geometry, span, kRows, kKeys)),
        sequence(run.sequence),
        kv_head(run.unit % geometry.num_kv_heads),
        first_row(run.unit / geometry.num_kv_heads * kRows),
        tile(run.tile),
        remaining(run.length) {}

  __device__ int FirstKey() const { return (tiles.first + tile) * kKeys; }

  __device__ void Advance(const Geometry& geometry, const SequenceSpan* spans) {
    if (--remaining <= 0 || ++tile < tiles.count) return;
    tile = 0;
    if (++kv_head < geometry.num_kv_heads) return;
    kv_head = 0;
    first_row += kRows;
    if (first_row < geometry.NumRows(span)) return;
    first_row = 0;
    do {
      span = LoadSpan(&spans[++sequence]);
    } while (span.num_queries == 0);
    tiles = TilesOf(geometry, span, kRows, kKeys);
  }

  SequenceSpan span;
  SequenceTiles tiles;
  int sequence;
  int kv_head;
  int first_row;
  int tile;
  int remaining;  // This tile included.
};

// The warps share out a unit's rows, and if it has too few, each tile's keys.
template <int kDim, int kRows>
class Worker {
 public:
  static constexpr int kKeys = DecodeTileKeys(kDim);
  static constexpr int kStages = kDim == 64 ? 4 : 3;
  using Tile = KvTile<kDim, kKeys>;

  struct Shared {
    Tile stages[kStages];
    float2 peak_and_sum[kWarps][kWarpRows];
  };

  __device__ Worker(const Problem& problem, const DecodePlan& plan,
                    Shared& shared, int index, const TileRun& run)
      : problem_(problem),
        plan_(plan),
        shared_(shared),
        mailbox_(plan.mailboxes + index * kLetters),
        policy_(CachePolicy(plan.evict_first)),
        run_length_(run.length),
        warp_(threadIdx.x / kWarpSize),
        fetching_(problem.geometry, run),
        current_(fetching_) {}

  __device__ __forceinline__ void Run() {
    Start();
    bool began_unit = current_.tile == 0;
    for (int stage = 0; current_.remaining > 0;
         stage = stage + 1 == kStages ? 0 : stage + 1) {
      Tile& tile = shared_.stages[stage];
      WaitForCopies<kStages - 1>();
      SyncReaders();
      Attend(tile);
      const Position done = current_;
      current_.Advance(problem_.geometry, plan_.spans);
      if (current_.remaining == 0 || current_.tile == 0) {
        if (current_.remaining > 0) LoadQueries();
        Finish(done, began_unit, reinterpret_cast<float*>(&tile));
        attention_.Reset();
        began_unit = true;
      }
      SyncReaders();
      if (fetching_.remaining > 0) {
        Fetch(tile, NextSlab(), [](int) { return true; });
      }
      CommitCopies();
    }
  }

 private:
  using Position = Cursor<kRows, kKeys>;
  static constexpr int kRowWarps = kRows / kWarpRows;
  static constexpr int kKeyWarps = kWarps / kRowWarps;
  static constexpr int kSlabKeys = kKeys / kWarps;
  static constexpr int kLetters = kRows * kDim / 4;
  // Results pass through a spent stage, as many channels at a time as fit.
  static constexpr int kChannels = std::min(kDim, 128);
  static constexpr int kQuads = kChannels / 4;
  // How many letters a thread asks for at once.
  static constexpr int kItems = kRows == kMaxUnitRows && kDim <= 128 ? 4 : 1;
  static constexpr int kSenders = kRows == kWarpRows ? 8 : 3;

  // The keys of a tile that one warp copies. They lie in one page.
  struct Slab {
    int64_t cache_row = 0;
    int num_valid = 0;
    int num_old = 0;  // Written before the plan was made.

    __device__ bool IsNew(int row) const {
      return row >= num_old && row < num_valid;
    }
  };

  // With one warp's worth of rows, a warp reads only the keys that it copied.
  __device__ void SyncReaders() const {
    kRowWarps == 1 ? __syncwarp() : __syncthreads();
  }

  __device__ int SlabKey() const {
    return fetching_.FirstKey() + warp_ * kSlabKeys;
  }

  __device__ void LookUpBlock() {
    block_ = __ldcg(problem_.BlockOf(fetching_.span, SlabKey()));
  }

  __device__ __forceinline__ Slab NextSlab() {
    const int num_valid = fetching_.span.context - SlabKey();
    const Slab slab{
        problem_.geometry.CacheRow(block_, fetching_.kv_head, SlabKey()),
        num_valid, num_valid - fetching_.span.num_queries};
    fetching_.Advance(problem_.geometry, plan_.spans);
    LookUpBlock();
    return slab;
  }

  template <typename Wanted>
  __device__ __forceinline__ void Fetch(Tile& tile, const Slab& slab,
                                        Wanted wanted) {
    tile.template Fetch<kSlabKeys>(problem_, warp_ * kSlabKeys, slab.cache_row,
                                   slab.num_valid, policy_, wanted);
  }

  // Fills every stage. Only the queries and their own keys have to wait for the
  // previous kernel. Lane i remembers the slab of stage i until then.
  __device__ __forceinline__ void Start() {
    LookUpBlock();
    asm volatile("prefetch.global.L2 [%0];" ::"l"(mailbox_ + threadIdx.x));
    Slab kept;
#pragma unroll 1
    for (int stage = 0; stage < kStages && fetching_.remaining > 0; ++stage) {
      const Slab slab = NextSlab();
      if (Lane() == stage) kept = slab;
      Fetch(shared_.stages[stage], slab,
            [&](int row) { return !slab.IsNew(row); });
    }
    attention_.Reset();
    unsigned unfinished = __ballot_sync(
        kAllLanes, kept.num_old < kSlabKeys && kept.num_valid > 0);
    WaitForEarlierKernels();
    for (; unfinished != 0; unfinished &= unfinished - 1) {
      const int stage = __ffs(unfinished) - 1;
      const Slab slab{__shfl_sync(kAllLanes, kept.cache_row, stage),
                      __shfl_sync(kAllLanes, kept.num_valid, stage),
                      __shfl_sync(kAllLanes, kept.num_old, stage)};
      Fetch(shared_.stages[stage], slab,
            [&](int row) { return slab.IsNew(row); });
    }
    LoadQueries();
    CommitCopies();
    WaitForCopies<0>();
  }

  __device__ int WarpRow() const {
    return current_.first_row + warp_ / kKeyWarps * kWarpRows;
  }

  __device__ __forceinline__ void LoadQueries() {
    attention_.LoadQueries(problem_, current_.span, current_.kv_head,
                           WarpRow());
  }

  __device__ __forceinline__ void Attend(const Tile& tile) {
    constexpr int kCount = kKeys / kKeyWarps;
    if (WarpRow() >= problem_.geometry.NumRows(current_.span)) return;
    const int first = warp_ % kKeyWarps * kCount;
    attention_.template Attend<kCount>(tile, first, current_.FirstKey() + first,
                                       problem_.scale_log2);
  }

  static constexpr int StashAt(int warp, int row, int channel) {
    return (warp * kWarpRows + row) * kChannels + (channel ^ (row % 4 * 8));
  }

  __device__ __forceinline__ void Stash(float* stash, int first_channel,
                                        int num_rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = LaneRow(half);
      const float sum = attention_.softmax.RowSum(half);
      if (warp_ / kKeyWarps * kWarpRows + row >= num_rows) continue;
      if (Lane() % 4 == 0) {
        shared_.peak_and_sum[warp_][row] = {attention_.softmax.peak[half], sum};
      }
#pragma unroll
      for (int channel = 0; channel < kChannels; channel += 8) {
        const float* pair =
            &attention_.out[(first_channel + channel) / 2 + 2 * half];
        *reinterpret_cast<float2*>(
            &stash[StashAt(warp_, row, channel + Lane() % 4 * 2)]) = {pair[0],
                                                                      pair[1]};
      }
    }
  }

  // An item is four channels of one row.
  __device__ __forceinline__ Partial Unstash(const float* stash,
                                             int item) const {
    const int row = item / kQuads % kWarpRows;
    Partial parts[kKeyWarps];
#pragma unroll
    for (int i = 0; i < kKeyWarps; ++i) {
      const int warp = item / kQuads / kWarpRows * kKeyWarps + i;
      const float2 totals = shared_.peak_and_sum[warp][row];
      parts[i] = {totals.x, totals.y,
                  *reinterpret_cast<const float4*>(
                      &stash[StashAt(warp, row, item % kQuads * 4)])};
    }
    if (kKeyWarps == 1) return parts[0];
    Partial merged;
    merged.Merge(parts);
    return merged;
  }

  __device__ __forceinline__ void Store(const Position& unit, int first_channel,
                                        int item,
                                        const Partial& partial) const {
    const float4 out = partial.Normalized();
    Element* row = problem_.out +
                   problem_.geometry.RowOffset(unit.span, unit.kv_head,
                                               unit.first_row + item / kQuads,
                                               problem_.out_stride);
    reinterpret_cast<uint2*>(row + first_channel)[item % kQuads] = {
        PackPair(out.x, out.y), PackPair(out.z, out.w)};
  }

  // Sends kItems items on: to the output if this worker began their unit, and
  // otherwise to the one that did.
  __device__ __forceinline__ void Deliver(const Position& unit, bool began_unit,
                                          const float* stash, int first_channel,
                                          int first_item, int num_items) const {
    Letter* box = mailbox_ + first_channel / 4 * kRows + first_item;
    Partial partials[kItems];
#pragma unroll
    for (int i = 0; i < kItems && i < num_items; ++i) {
      partials[i] = Unstash(stash, first_item + i * kThreads);
      if (!began_unit) Post(box + i * kThreads, Seal(partials[i]));
    }
    if (!began_unit) return;
    const int rest = unit.tiles.count - unit.tile - 1;
    const int num_senders = rest == 0 ? 0 : CeilDiv(rest, run_length_);
    for (int sender = 0; sender < num_senders; sender += kSenders) {
      Collect<kSenders, kLetters, kThreads>(box + (sender + 1) * kLetters,
                                            num_senders - sender, num_items,
                                            partials);
    }
#pragma unroll
    for (int i = 0; i < kItems && i < num_items; ++i) {
      Store(unit, first_channel, first_item + i * kThreads, partials[i]);
    }
  }

  // Ends this worker's part of a unit, whose last tile was at `unit`.
  __device__ __forceinline__ void Finish(const Position& unit, bool began_unit,
                                         float* stash) {
    const int num_rows =
        min(problem_.geometry.NumRows(unit.span) - unit.first_row, kRows);
    const int end = num_rows * kQuads;
#pragma unroll
    for (int channel = 0; channel < kDim; channel += kChannels) {
      __syncthreads();
      Stash(stash, channel, num_rows);
      __syncthreads();
#pragma unroll 1
      for (int item = threadIdx.x; item < end; item += kItems * kThreads) {
        Deliver(unit, began_unit, stash, channel, item,
                CeilDiv(end - item, kThreads));
      }
    }
    __syncthreads();
  }

  const Problem& problem_;
  const DecodePlan& plan_;
  Shared& shared_;
  Letter* const mailbox_;
  const uint64_t policy_;
  const int run_length_;
  const int warp_;
  Position fetching_;
  int block_ = 0;  // Of this warp's slab at `fetching_`.
  Position current_;
  WarpAttention<kDim> attention_;
};

template <int kDim, int kRows>
__global__ void __launch_bounds__(kThreads, 2)
    DecodeKernel(const __grid_constant__ Problem problem,
                 const __grid_constant__ DecodePlan plan) {
  using Self = Worker<kDim, kRows>;
  extern __shared__ __align__(128) uint4 memory[];
  AllowNextKernel();
  // Blocks start in order, so in this order a worker waits only for workers
  // that have started.
  const int index = gridDim.x - 1 - blockIdx.x;
  const TileRun run = LoadRun(&plan.runs[index]);
  if (run.length == 0) {
    if (index == 0) WaitForEarlierKernels();
    return;
  }
  Self worker(problem, plan, *reinterpret_cast<typename Self::Shared*>(memory),
              index, run);
  worker.Run();
}

template <int kDim>
void LaunchDecode(CudaDevice& device, const Problem& problem,
                  const DecodePlan& plan) {
  Launch(device, "DecodeAttention",
         plan.unit_rows == kMaxUnitRows ? DecodeKernel<kDim, kMaxUnitRows>
                                        : DecodeKernel<kDim, MinUnitRows(kDim)>,
         {.grid = plan.num_workers,
          .block = kThreads,
          .shared_bytes = sizeof(typename Worker<kDim, kMaxUnitRows>::Shared)},
         problem, plan);
}

}  // namespace

void RunDecode(CudaDevice& device, const Problem& problem,
               const DecodePlan& plan) {
  switch (problem.geometry.head_dim) {
    case 64:
      return LaunchDecode<64>(device, problem, plan);
    case 128:
      return LaunchDecode<128>(device, problem, plan);
    default:
      return LaunchDecode<256>(device, problem, plan);
  }
}

}  // namespace quire::cuda::attention
