#ifndef QUIRE_KERNELS_CUDA_DEVICE_WEIGHT_LOADER_H_
#define QUIRE_KERNELS_CUDA_DEVICE_WEIGHT_LOADER_H_

#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/device/cuda_device.h"

namespace quire::cuda {

// Brings host memory to the device through pinned buffers. Each of several
// threads fills one of its buffers while another is on its way.
class WeightLoader {
 public:
  explicit WeightLoader(CudaDevice& device);
  ~WeightLoader();

  // On success the sources have been read and the copies queued.
  absl::Status Load(std::span<const WeightCopy> copies);

 private:
  class Lane;

  CudaDevice& device_;
  std::vector<std::unique_ptr<Lane>> lanes_;  // Kept: pinning is slow.
};

}  // namespace quire::cuda

#endif  // QUIRE_KERNELS_CUDA_DEVICE_WEIGHT_LOADER_H_
