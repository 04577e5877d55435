#ifndef QUIRE_KERNELS_CUDA_DEVICE_CUDA_DEVICE_H_
#define QUIRE_KERNELS_CUDA_DEVICE_CUDA_DEVICE_H_

#include <cuda_runtime_api.h>

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/device.h"

namespace quire::cuda {

struct DeviceTraits {
  int num_sms = 0;
  int max_shared_bytes = 0;  // That one block may opt in to.
  // Whether to use the kernels in *_sm90.cu.
  bool hopper = false;
  // Whether a kernel may start before the previous one ends.
  bool overlap_launches = false;
};

// Switches for the fast paths, so that they can be compared with the plain.
struct DeviceOptions {
  bool allow_hopper = true;
  bool allow_overlap = true;
};

// 0 where there is no driver.
int CountDevices();

class CudaDevice : public Device {
 public:
  static absl::StatusOr<std::unique_ptr<CudaDevice>> Create(
      int device_id, DeviceOptions options = {});

  virtual const DeviceTraits& traits() const = 0;
  // Also makes this GPU the calling thread's current one.
  virtual cudaStream_t stream() const = 0;
  // These keep the first failure for status().
  virtual void Check(cudaError_t error, const char* what) = 0;
  virtual void Fail(absl::Status status) = 0;
  // Lets a kernel use `bytes` of dynamic shared memory. Every kernel also gets
  // the same split of an SM's memory between L1 and shared: an SM must drain
  // before it changes the split, which would stop launches from overlapping.
  virtual void ReserveSharedMemory(const void* kernel, int bytes) = 0;
};

}  // namespace quire::cuda

#endif  // QUIRE_KERNELS_CUDA_DEVICE_CUDA_DEVICE_H_
