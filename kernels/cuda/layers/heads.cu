#include <bit>

#include "common/integer_math.h"
#include "common/status.h"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/layers/heads.cuh"
#include "kernels/cuda/layers/octet.cuh"
#include "kernels/cuda/layers/row_ops.h"

namespace quire::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockCols = kThreads * kOctet;

// A thread takes the same octet of kHeads heads, which share its angles.
template <int kHeads>
__global__ void __launch_bounds__(kThreads)
    HeadsKernel(const Addends qkv, const QkNormRopeStoreArgs args) {
  const int blocks = CeilDiv(qkv.matrix.cols, kHeads * kBlockCols);
  const int row = blockIdx.x / blocks;
  const int first_col =
      blockIdx.x % blocks * kHeads * kBlockCols + threadIdx.x * kOctet;
  const int head_bits = __ffs(args.cache.head_dim) - 1;
  const int channel = first_col & (args.cache.head_dim - 1);
  int cols[kHeads];
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const int col = first_col + i * kBlockCols;
    cols[i] = col < qkv.matrix.cols ? col : channel;
  }
  AllowNextKernel();
  HeadRole role;
  role.Load(args, cols[0] >> head_bits, channel);
  WaitForEarlierKernels();

  TokenRotation rotation;
  rotation.Load(args, row, channel);
  Octet values[kHeads];
  LoadAddends(qkv, row, cols, values);
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    if (i > 0) role.Load(args, cols[i] >> head_bits, channel);
    rotation.Finish(args, role, values[i],
                    first_col + i * kBlockCols < qkv.matrix.cols);
  }
}

}  // namespace

void RotateAndStoreHeads(CudaDevice& device, const Addends& qkv,
                         const QkNormRopeStoreArgs& args) {
  const unsigned head_dim = args.cache.head_dim;
  if (!std::has_single_bit(head_dim) || head_dim < 2 * kOctet ||
      head_dim > kWarpSize * kOctet) {
    device.Fail(InvalidArgument(
        "The CUDA backend needs a head size that is a power of two from 16 to "
        "256, not ",
        head_dim));
    return;
  }
  const int heads = qkv.matrix.rows <= 64 ? 1 : 2;
  const int blocks = CeilDiv(qkv.matrix.cols, heads * kBlockCols);
  Launch(device, "QkNormRopeStore",
         heads == 1 ? HeadsKernel<1> : HeadsKernel<2>,
         {.grid = dim3(qkv.matrix.rows * blocks), .block = dim3(kThreads)}, qkv,
         args);
}

}  // namespace quire::cuda
