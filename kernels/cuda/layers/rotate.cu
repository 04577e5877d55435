#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/layers/row_ops.h"

namespace quire::cuda {
namespace {

constexpr int kThreads = 256;

// A block for each row, and a thread for each pair.
__global__ void __launch_bounds__(kThreads) RotateKernel(RotateArgs args) {
  AllowNextKernel();
  WaitForEarlierKernels();
  const Rope& rope = args.rope;
  const int pairs = rope.dim / 2;
  const int64_t position =
      int64_t{args.positions[blockIdx.x]} * args.position_stride;
  const float* angles = rope.table + position * rope.dim;
  for (int i = threadIdx.x; i < args.x.cols / args.head_dim * pairs;
       i += kThreads) {
    const int pair = i % pairs;
    uint16_t* first = args.x.Row<uint16_t>(blockIdx.x) +
                      i / pairs * args.head_dim + rope.first_channel +
                      (rope.interleaved ? 2 * pair : pair);
    uint16_t* second = first + (rope.interleaved ? 1 : pairs);
    const float cos = angles[pair];
    const float sin =
        args.inverse ? -angles[pairs + pair] : angles[pairs + pair];
    const float a = BFloat16ToFloat(*first);
    const float b = BFloat16ToFloat(*second);
    *first = FloatToBFloat16(a * cos - b * sin);
    *second = FloatToBFloat16(b * cos + a * sin);
  }
}

}  // namespace

void RotateInPlace(CudaDevice& device, const RotateArgs& args) {
  Launch(device, "Rotate", RotateKernel,
         {.grid = dim3(args.x.rows), .block = dim3(kThreads)}, args);
}

}  // namespace quire::cuda
