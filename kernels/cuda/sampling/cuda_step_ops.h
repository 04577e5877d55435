#ifndef QUIRE_KERNELS_CUDA_SAMPLING_CUDA_STEP_OPS_H_
#define QUIRE_KERNELS_CUDA_SAMPLING_CUDA_STEP_OPS_H_

#include <memory>

#include "kernels/cuda/device/cuda_device.h"
#include "kernels/step_ops.h"

namespace quire::cuda {

std::unique_ptr<StepOps> CreateStepOps(CudaDevice& device);

}  // namespace quire::cuda

#endif  // QUIRE_KERNELS_CUDA_SAMPLING_CUDA_STEP_OPS_H_
