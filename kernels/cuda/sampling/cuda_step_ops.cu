#include <algorithm>

#include "common/integer_math.h"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/sampling/cuda_step_ops.h"
#include "kernels/step_logic.h"

namespace quire::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kNgramThreads = 1024;

// Blocks with the same x share a row.
__global__ void __launch_bounds__(kThreads)
    PrepareRows(SlotTable slots, Batch batch, int32_t mask_token) {
  AllowNextKernel();
  WaitForEarlierKernels();
  const BatchRow row = batch.rows[blockIdx.x];
  const SequenceSpan span = ClampRow(slots, row, mask_token);
  const int first = blockIdx.y * blockDim.x + threadIdx.x;
  for (int i = first; i < row.num_tokens; i += gridDim.y * blockDim.x) {
    PrepareToken(slots, batch, row, span, mask_token, i);
  }
  if (first == 0) batch.spans[blockIdx.x] = span;
}

__global__ void __launch_bounds__(kThreads)
    CommitRows(SlotTable slots, Batch batch, const int32_t* sampled,
               RowOutcome* outcomes) {
  AllowNextKernel();
  WaitForEarlierKernels();
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i >= batch.shape.num_sequences) return;
  const BatchRow row = batch.rows[i];
  const SequenceSpan span = batch.spans[i];
  outcomes[i] = CommitRow(slots, row, span, sampled);
}

__global__ void __launch_bounds__(kThreads)
    StoreDraftRows(SlotTable slots, StoreDraftsArgs args) {
  AllowNextKernel();
  WaitForEarlierKernels();
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i >= args.batch.shape.num_sequences) return;
  StoreRowDrafts(slots, args, args.batch.rows[i]);
}

// One block for a row.
__global__ void __launch_bounds__(kNgramThreads)
    DraftNgramRows(SlotTable slots, NgramArgs args) {
  __shared__ long long best;
  AllowNextKernel();
  if (threadIdx.x == 0) best = 0;
  __syncthreads();
  WaitForEarlierKernels();
  const BatchRow row = args.rows[blockIdx.x];
  if (row.slot == kNone) return;
  const int32_t length = slots.sequences[row.slot].length;
  const int32_t* tokens = slots.TokensOf(row.slot);
  int64_t own = 0;
  for (int follower = 1 + threadIdx.x; follower < length;
       follower += kNgramThreads) {
    own = max(own, NgramScore(tokens, length, args, follower));
  }
  if (own > 0) atomicMax(&best, own);
  __syncthreads();
  if (threadIdx.x == 0) StoreNgramDrafts(slots, row, best);
}

LaunchShape ThreadPerRow(const Batch& batch) {
  return {.grid = dim3(CeilDiv(batch.shape.num_sequences, kThreads)),
          .block = kThreads};
}

class CudaStepOps final : public StepOps {
 public:
  explicit CudaStepOps(CudaDevice& device) : device_(device) {}

  void Prepare(const SlotTable& slots, const Batch& batch,
               int32_t mask_token) override {
    constexpr int kMaxBlocksPerRow = 16;
    const BatchShape& shape = batch.shape;
    const int blocks_per_row = std::clamp(
        CeilDiv(shape.max_long_query, kThreads), 1, kMaxBlocksPerRow);
    Launch(device_, "Prepare", PrepareRows,
           {.grid = dim3(shape.num_sequences, blocks_per_row),
            .block = dim3(shape.max_long_query > 0 ? kThreads : kWarpSize)},
           slots, batch, mask_token);
  }

  void Commit(const SlotTable& slots, const Batch& batch,
              const int32_t* sampled, RowOutcome* outcomes) override {
    Launch(device_, "Commit", CommitRows, ThreadPerRow(batch), slots, batch,
           sampled, outcomes);
  }

  void StoreDrafts(const SlotTable& slots,
                   const StoreDraftsArgs& args) override {
    Launch(device_, "StoreDrafts", StoreDraftRows, ThreadPerRow(args.batch),
           slots, args);
  }

  void DraftNgrams(const SlotTable& slots, const NgramArgs& args) override {
    Launch(device_, "DraftNgrams", DraftNgramRows,
           {.grid = dim3(args.num_sequences), .block = kNgramThreads}, slots,
           args);
  }

 private:
  CudaDevice& device_;
};

}  // namespace

std::unique_ptr<StepOps> CreateStepOps(CudaDevice& device) {
  return std::make_unique<CudaStepOps>(device);
}

}  // namespace quire::cuda
