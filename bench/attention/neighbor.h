#ifndef QUIRE_BENCH_ATTENTION_NEIGHBOR_H_
#define QUIRE_BENCH_ATTENTION_NEIGHBOR_H_

#include "kernels/cuda/device/cuda_device.h"

namespace quire {

// Stands in for the projections on either side of attention: it starts early,
// holds as much shared memory as they do, and runs for a few microseconds.
void LaunchNeighbor(cuda::CudaDevice& device);

}  // namespace quire

#endif  // QUIRE_BENCH_ATTENTION_NEIGHBOR_H_
