// A step's raw results, and their way from the device to a StepResult.

#ifndef QUIRE_WORKER_RUNTIME_STEP_OUTPUTS_H_
#define QUIRE_WORKER_RUNTIME_STEP_OUTPUTS_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "common/step.h"
#include "kernels/arena.h"
#include "kernels/sampler.h"
#include "kernels/step_ops.h"
#include "worker/runtime/step_layout.h"

namespace quire {

struct StepOutputs {
  static StepOutputs OnDevice(Arena& arena, const StepLimits& limits);

  LogprobRecord* prompt_logprobs = nullptr;  // [tokens]
  LogprobRecord* logprobs = nullptr;         // [samples]
  int32_t* sampled = nullptr;                // [samples]
  RowOutcome* outcomes = nullptr;            // [sequences]
};

// A copy of the outputs in staging memory, for one step in flight.
class Download {
 public:
  static absl::StatusOr<Download> Create(Device& device,
                                         const StepLimits& limits);

  void Queue(Device& device, const StepOutputs& outputs,
             const StepLayout& layout);
  // Once the copy has ended. The rows are in the plan's order.
  std::vector<RowResult> Read(const StepLayout& layout) const;

 private:
  Buffer staging_;
  CopyRange* ranges_ = nullptr;
  StepOutputs copy_;
};

}  // namespace quire

#endif  // QUIRE_WORKER_RUNTIME_STEP_OUTPUTS_H_
