#include <cstdint>

#include "bench/attention/neighbor.h"
#include "kernels/cuda/device/launch.cuh"

namespace quire {
namespace {

__global__ void NeighborKernel() {
  constexpr int64_t kCycles = 10'000;
  cuda::AllowNextKernel();
  cuda::WaitForEarlierKernels();
  const int64_t end = clock64() + kCycles;
  while (clock64() < end) {
  }
}

}  // namespace

void LaunchNeighbor(cuda::CudaDevice& device) {
  cuda::Launch(device, "Neighbor", NeighborKernel,
               {.grid = device.traits().num_sms,
                .block = cuda::kWarpSize,
                .shared_bytes = 96 * 1024});
}

}  // namespace quire
