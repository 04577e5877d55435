#ifndef QUIRE_KERNELS_CUDA_CUDA_BACKEND_H_
#define QUIRE_KERNELS_CUDA_CUDA_BACKEND_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace quire {

// Names of the GPUs, by device id. Empty where there is no driver.
std::vector<std::string> ListCudaDevices();

// Activations, weights and KV are bfloat16. Needs sm_80 or later.
absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(int device_id);

}  // namespace quire

#endif  // QUIRE_KERNELS_CUDA_CUDA_BACKEND_H_
