#ifndef QUIRE_KERNELS_CPU_CPU_STEP_OPS_H_
#define QUIRE_KERNELS_CPU_CPU_STEP_OPS_H_

#include <memory>

#include "kernels/step_ops.h"

namespace quire::cpu {

std::unique_ptr<StepOps> CreateStepOps();

}  // namespace quire::cpu

#endif  // QUIRE_KERNELS_CPU_CPU_STEP_OPS_H_
