// Proposes tokens for the served model to verify. A step drafts, verifies and
// commits, so no draft outlives its step and the count may change at any time.

#ifndef QUIRE_WORKER_SPECULATION_DRAFTER_H_
#define QUIRE_WORKER_SPECULATION_DRAFTER_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/arena.h"
#include "worker/models/language_model.h"
#include "worker/models/model_context.h"

namespace quire {

class Drafter {
 public:
  // Null if the options ask for no speculation.
  static absl::StatusOr<std::unique_ptr<Drafter>> Load(ModelContext& context,
                                                       LanguageModel& target);

  virtual ~Drafter() = default;

  // A drafter's KV lives under the same block ids as the target's.
  virtual int64_t bytes_per_block() const { return 0; }
  virtual void AllocateCache(Arena& /*pool*/, int /*num_blocks*/) {}

  // Stores drafts in the slots. `pass.batch` is not yet prepared, and has a row
  // of max_drafts + 1 tokens and k samples for each sequence that wants k
  // drafts. `verifying_rows` are the same sequences' rows in the target's
  // batch.
  virtual void Draft(const Pass& pass, const BatchRow* verifying_rows) = 0;

  // Observe follows every forward pass of the target, which has filled taps().
  virtual Taps taps() const { return {}; }
  virtual void Observe(const Pass& /*pass*/) {}
};

}  // namespace quire

#endif  // QUIRE_WORKER_SPECULATION_DRAFTER_H_
