// The slots on the device, and the little that the host knows about them.

#ifndef QUIRE_WORKER_RUNTIME_SLOT_STORE_H_
#define QUIRE_WORKER_RUNTIME_SLOT_STORE_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "common/step.h"
#include "common/worker_options.h"
#include "kernels/arena.h"
#include "kernels/sampler.h"
#include "kernels/slots.h"
#include "worker/runtime/adapter_store.h"
#include "worker/runtime/uploads.h"

namespace quire {

struct HostSlot {
  bool occupied = false;
  int32_t num_blocks = 0;
  SamplingStages stages;
  int32_t logprobs = -1;
  int32_t prompt_logprobs = -1;
  std::vector<int32_t> prompt;  // Only with prompt logprobs.
  int64_t prompt_position = 0;  // The next to compute, until the prompt ends.
  VirtualRows virtual_tokens;
  int32_t lora = kNone;
};

// Checks every id and size that it is given, so that no plan can make a kernel
// leave its buffers.
class SlotStore {
 public:
  SlotStore(Arena& arena, const WorkerOptions& options, int vocab_size,
            AdapterStore adapters);

  // Frees every slot, for a pool of this size.
  void Reset(int num_blocks);
  // Applies all of a plan but its rows. Reset after a failure.
  absl::Status Apply(const StepPlan& plan, Uploads& uploads);

  // Null unless `slot` is in range and occupied.
  HostSlot* Find(int32_t slot);
  const SlotTable& table() const { return table_; }
  const AdapterStore& adapters() const { return adapters_; }

 private:
  absl::Status Check(const Admission& admission) const;
  void Admit(const Admission& admission, Uploads& uploads);
  absl::Status Grant(const BlockGrant& grant, Uploads& uploads);

  int vocab_size_;
  int num_blocks_ = 0;
  SlotTable table_;
  std::vector<HostSlot> slots_;
  AdapterStore adapters_;
};

}  // namespace quire

#endif  // QUIRE_WORKER_RUNTIME_SLOT_STORE_H_
