#include "kernels/cuda/layers/matmul_plan.h"

#include <algorithm>
#include <bit>

#include "common/integer_math.h"
#include "kernels/cuda/device/tensor_map.h"

namespace quire::cuda {
namespace {

constexpr int kMaxClusterSize = 8;
// Leaves room on the SM for the next projection and the kernels in between.
constexpr int kHalfSharedBytes = 110 << 10;

int Steps(const MatmulShape& shape, const MatmulPlan& plan) {
  return CeilDiv(shape.depth, plan.panels * kTileCols);
}

}  // namespace

bool IsValidPlan(const MatmulShape& shape, const MatmulPlan& plan,
                 const DeviceTraits& traits) {
  if (!traits.hopper || shape.rows % kWarpRows != 0 ||
      std::ranges::count(kTokenTiles, plan.tile_tokens) == 0 ||
      plan.tile_rows % kWarpRows != 0 || plan.tile_rows > kMaxTileRows ||
      plan.stages < 1 || plan.splits > Steps(shape, plan) ||
      plan.shared_bytes() > traits.max_shared_bytes ||
      (plan.multicast && plan.tile_tokens < 16) ||
      (plan.tile_tokens == 224 && plan.warpgroups() == 3)) {
    return false;
  }
  if (plan.fuse_heads) {
    return shape.use == MatmulUse::kHeads && !plan.multicast &&
           plan.tile_rows == shape.head_dim &&
           plan.tile_rows % kWarpgroupRows == 0 &&
           std::has_single_bit<unsigned>(plan.tile_rows) &&
           shape.tokens <= plan.tile_tokens &&
           plan.tile_tokens <= kMaxFusedHeadTokens &&
           plan.splits <= kMaxClusterSize &&
           std::has_single_bit<unsigned>(plan.splits);
  }
  const int64_t part_bytes = int64_t{shape.tokens} * shape.rows * 4;
  return plan.splits == 1 || plan.splits * part_bytes <= kMatmulWorkspaceBytes;
}

MatmulPlan WithRing(const MatmulShape& shape, MatmulPlan plan,
                    int shared_bytes) {
  plan.stages = std::min(kMaxStages, CeilDiv(Steps(shape, plan), plan.splits));
  while (plan.stages > 0 && plan.shared_bytes() > shared_bytes) --plan.stages;
  return plan;
}

std::optional<MatmulPlan> PlanMatmul(const MatmulShape& shape,
                                     const DeviceTraits& traits) {
  if (shape.tokens > 128) return std::nullopt;
  MatmulPlan plan;
  plan.tile_tokens = *std::ranges::lower_bound(kTokenTiles, shape.tokens);
  plan.tile_rows = shape.tokens <= 16 ? 64 : 128;
  plan.panels = shape.tokens <= 16 ? 2 : 1;
  if (shape.use == MatmulUse::kHeads && shape.head_dim <= 128 &&
      shape.head_dim >= 64 && shape.tokens <= 32) {
    plan.fuse_heads = true;
    plan.tile_rows = shape.head_dim;
    plan.panels = 1;
  }
  if (shape.use == MatmulUse::kGate && shape.tokens > 16) {
    plan.tile_rows = std::min(
        kMaxTileRows, RoundUp(CeilDiv(shape.rows, traits.num_sms), kWarpRows));
  }
  if (shape.use == MatmulUse::kHeads || shape.use == MatmulUse::kNorm) {
    const int tiles = CeilDiv(shape.rows, plan.tile_rows);
    while (plan.splits < 4 && 2 * plan.splits * tiles <= traits.num_sms &&
           2 * plan.splits <= Steps(shape, plan)) {
      plan.splits *= 2;
    }
  }
  plan =
      WithRing(shape, plan, shape.tokens <= 32 ? kHalfSharedBytes : 220 << 10);
  if (!IsValidPlan(shape, plan, traits)) return std::nullopt;
  return plan;
}

}  // namespace quire::cuda
