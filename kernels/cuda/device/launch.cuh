// Launches kernels with programmatic dependent launch.
//
// A kernel may start while any number of earlier ones still run. Until it has
// called WaitForEarlierKernels it may read only what nothing in flight writes,
// such as weights, and may write no global memory. Some thread of every kernel
// must make that call, or its successors would not wait for its predecessors.
// Do not read activations through `const __restrict__` or __ldg: the compiler
// may move such a load above the wait.

#ifndef QUIRE_KERNELS_CUDA_DEVICE_LAUNCH_CUH_
#define QUIRE_KERNELS_CUDA_DEVICE_LAUNCH_CUH_

#include <cuda_runtime.h>

#include "kernels/cuda/device/cuda_device.h"

namespace quire::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;
  dim3 cluster = {1, 1, 1};
  // False makes the kernel start only once all earlier work has ended.
  bool overlap = true;
};

__device__ __forceinline__ void WaitForEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or ended.
__device__ __forceinline__ void AllowNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <typename... Params, typename... Args>
void Launch(CudaDevice& device, const char* name, void (*kernel)(Params...),
            const LaunchShape& shape, const Args&... args) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  device.ReserveSharedMemory(reinterpret_cast<const void*>(kernel),
                             shape.shared_bytes);
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.overlap && device.traits().overlap_launches) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster.x * shape.cluster.y * shape.cluster.z > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {shape.cluster.x, shape.cluster.y,
                                          shape.cluster.z};
  }
  const cudaLaunchConfig_t config{
      .gridDim = shape.grid,
      .blockDim = shape.block,
      .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
      .stream = device.stream(),
      .attrs = attributes,
      .numAttrs = count};
  device.Check(cudaLaunchKernelEx(&config, kernel, args...), name);
}

}  // namespace quire::cuda

#endif  // QUIRE_KERNELS_CUDA_DEVICE_LAUNCH_CUH_
