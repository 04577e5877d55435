#ifndef QUIRE_KERNELS_CUDA_DEVICE_ERRORS_H_
#define QUIRE_KERNELS_CUDA_DEVICE_ERRORS_H_

#include <cuda_runtime_api.h>

#include "absl/status/status.h"

namespace quire::cuda {

// Names `what` failed, and clears the thread's last error.
absl::Status ToStatus(cudaError_t error, const char* what);

}  // namespace quire::cuda

#endif  // QUIRE_KERNELS_CUDA_DEVICE_ERRORS_H_
