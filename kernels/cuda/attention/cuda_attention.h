#ifndef QUIRE_KERNELS_CUDA_ATTENTION_CUDA_ATTENTION_H_
#define QUIRE_KERNELS_CUDA_ATTENTION_CUDA_ATTENTION_H_

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/attention.h"
#include "kernels/cuda/device/cuda_device.h"

namespace quire::cuda {

absl::StatusOr<std::unique_ptr<Attention>> CreateAttention(
    CudaDevice& device, const AttentionSpec& spec);

}  // namespace quire::cuda

#endif  // QUIRE_KERNELS_CUDA_ATTENTION_CUDA_ATTENTION_H_
