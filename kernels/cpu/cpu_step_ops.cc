#include "kernels/cpu/cpu_step_ops.h"

#include <algorithm>
#include <span>

#include "kernels/step_logic.h"

namespace quire::cpu {
namespace {

class CpuStepOps final : public StepOps {
 public:
  void Prepare(const SlotTable& slots, const Batch& batch,
               int32_t mask_token) override {
    for (int i = 0; i < batch.shape.num_sequences; ++i) {
      const BatchRow& row = batch.rows[i];
      batch.spans[i] = ClampRow(slots, row, mask_token);
      for (int32_t token = 0; token < row.num_tokens; ++token) {
        PrepareToken(slots, batch, row, batch.spans[i], mask_token, token);
      }
    }
  }

  void Commit(const SlotTable& slots, const Batch& batch,
              const int32_t* sampled, RowOutcome* outcomes) override {
    for (int i = 0; i < batch.shape.num_sequences; ++i) {
      outcomes[i] = CommitRow(slots, batch.rows[i], batch.spans[i], sampled);
    }
  }

  void StoreDrafts(const SlotTable& slots,
                   const StoreDraftsArgs& args) override {
    for (int i = 0; i < args.batch.shape.num_sequences; ++i) {
      StoreRowDrafts(slots, args, args.batch.rows[i]);
    }
  }

  void DraftNgrams(const SlotTable& slots, const NgramArgs& args) override {
    for (const BatchRow& row : std::span(args.rows, args.num_sequences)) {
      if (row.slot == kNone) continue;
      const int32_t* tokens = slots.TokensOf(row.slot);
      const int32_t length = slots.sequences[row.slot].length;
      int64_t best = 0;
      for (int32_t follower = 1; follower < length; ++follower) {
        best = std::max(best, NgramScore(tokens, length, args, follower));
      }
      StoreNgramDrafts(slots, row, best);
    }
  }
};

}  // namespace

std::unique_ptr<StepOps> CreateStepOps() {
  return std::make_unique<CpuStepOps>();
}

}  // namespace quire::cpu
