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

// For few rows, or partial sums: one thread for each octet.
__global__ void __launch_bounds__(kThreads)
    SpreadHeadsKernel(const Addends qkv, const QkNormRopeStoreArgs args) {
  const int row = blockIdx.y;
  const int own_col = blockIdx.x * kBlockCols + threadIdx.x * kOctet;
  const int channel = own_col & (args.cache.head_dim - 1);
  const bool inside = own_col < qkv.matrix.cols;
  const int col = inside ? own_col : channel;
  AllowNextKernel();
  HeadRole role;
  role.Load(args, col);
  WaitForEarlierKernels();
  TokenRotation rotation;
  Octet values[1];
  rotation.Load(args, row, channel);
  LoadAddends(qkv, row, {col}, values);
  rotation.Finish(args, role, values[0], inside);
}

// For many: a thread takes the same octet of several heads of a row, and loads
// their angles once.
__global__ void __launch_bounds__(kThreads, 8)
    RowHeadsKernel(const Matrix qkv, const float* bias,
                   const QkNormRopeStoreArgs args) {
  constexpr int kLineCols = 64;
  const int row = blockIdx.x;
  const int width = qkv.cols;
  const int offset = threadIdx.x * kOctet;
  const int channel = offset & (args.cache.head_dim - 1);
  AllowNextKernel();
  WaitForEarlierKernels();
  for (int col = threadIdx.x * kLineCols; col < width;
       col += kThreads * kLineCols) {
    asm volatile(
        "prefetch.global.L2 [%0];" ::"l"(qkv.Row<uint16_t>(row) + col));
  }
  TokenRotation rotation;
  rotation.Load(args, row, channel);
#pragma unroll 1
  for (int first = 0; first < width; first += kBlockCols) {
    const bool inside = first + offset < width;
    const int col = inside ? first + offset : channel;
    HeadRole role;
    role.Load(args, col);
    Octet values = LoadOctet(qkv.Row<uint16_t>(row) + col);
    if (bias != nullptr) values += LoadOctet(bias + col);
    rotation.Finish(args, role, values, inside);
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
  const int rows = qkv.matrix.rows;
  if (rows > 256 && qkv.matrix.dtype == DType::kBFloat16) {
    Launch(device, "QkNormRopeStore", RowHeadsKernel,
           {.grid = dim3(rows), .block = dim3(kThreads)}, qkv.matrix, qkv.bias,
           args);
    return;
  }
  Launch(device, "QkNormRopeStore", SpreadHeadsKernel,
         {.grid = dim3(CeilDiv(qkv.matrix.cols, kBlockCols), rows),
          .block = dim3(kThreads)},
         qkv, args);
}

}  // namespace quire::cuda
