#ifndef QUIRE_KERNELS_CUDA_LORA_CUDA_LORA_OPS_H_
#define QUIRE_KERNELS_CUDA_LORA_CUDA_LORA_OPS_H_

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cuda/device/cuda_device.h"
#include "kernels/lora_ops.h"

namespace quire::cuda {

absl::StatusOr<std::unique_ptr<LoraOps>> CreateLoraOps(CudaDevice& device,
                                                       int max_rows, int rank);

}  // namespace quire::cuda

#endif  // QUIRE_KERNELS_CUDA_LORA_CUDA_LORA_OPS_H_
