#ifndef QUIRE_KERNELS_CUDA_SAMPLING_CUDA_SAMPLER_H_
#define QUIRE_KERNELS_CUDA_SAMPLING_CUDA_SAMPLER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cuda/device/cuda_device.h"
#include "kernels/sampler.h"

namespace quire::cuda {

// Takes rows 256 at a time, which bounds its scratch memory. Each such group
// has its own collectives.
absl::StatusOr<std::unique_ptr<Sampler>> CreateSampler(CudaDevice& device,
                                                       const SamplerSpec& spec);

}  // namespace quire::cuda

#endif  // QUIRE_KERNELS_CUDA_SAMPLING_CUDA_SAMPLER_H_
