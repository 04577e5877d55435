// Ops that move sequences forward. kernels/step_logic.h defines what they do.

#ifndef QUIRE_KERNELS_STEP_OPS_H_
#define QUIRE_KERNELS_STEP_OPS_H_

#include <cstdint>

#include "kernels/batch.h"
#include "kernels/slots.h"

namespace quire {

// The new tokens are the first `num_committed` of the row's samples.
struct RowOutcome {
  int32_t num_committed = 0;
  int32_t num_drafts = 0;
  int32_t failed = 0;
};

struct StoreDraftsArgs {
  Batch batch;                       // Prepared with a mask token.
  const int32_t* drafted = nullptr;  // [samples]
  // Added to a drafted id, which indexes it, to give the target's id. Optional.
  const int32_t* id_offsets = nullptr;
};

struct NgramArgs {
  const BatchRow* rows = nullptr;
  int num_sequences = 0;
  int min_match = 0;
  int max_match = 0;
};

class StepOps {
 public:
  virtual ~StepOps() = default;

  // Derives the batch from the slots. With a `mask_token` other than kNone it
  // is a draft block: each sequence's newest token, then masks, of which the
  // first are sampled.
  virtual void Prepare(const SlotTable& slots, const Batch& batch,
                       int32_t mask_token) = 0;
  // Accepts the drafts that equal what was sampled before them, appends one
  // more token, and advances the slots. `outcomes` is [sequences].
  virtual void Commit(const SlotTable& slots, const Batch& batch,
                      const int32_t* sampled, RowOutcome* outcomes) = 0;

  // These two store drafts after each sequence's committed tokens.
  virtual void StoreDrafts(const SlotTable& slots,
                           const StoreDraftsArgs& args) = 0;
  // Continues the longest earlier match of a sequence's end; the latest such
  // match if there are several.
  virtual void DraftNgrams(const SlotTable& slots, const NgramArgs& args) = 0;
};

}  // namespace quire

#endif  // QUIRE_KERNELS_STEP_OPS_H_
