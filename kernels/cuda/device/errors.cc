#include "kernels/cuda/device/errors.h"

#include "absl/strings/str_cat.h"

namespace quire::cuda {

absl::Status ToStatus(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();
  return {error == cudaErrorMemoryAllocation
              ? absl::StatusCode::kResourceExhausted
              : absl::StatusCode::kInternal,
          absl::StrCat(what, ": ", cudaGetErrorString(error), " (",
                       cudaGetErrorName(error), ")")};
}

}  // namespace quire::cuda
