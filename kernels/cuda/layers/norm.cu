#include "common/integer_math.h"
#include "common/status.h"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/layers/octet.cuh"
#include "kernels/cuda/layers/row_ops.h"

namespace quire::cuda {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kMaxWarps = kMaxThreads / kWarpSize;
constexpr int kMaxOctets = 4;  // Per thread.

__device__ __forceinline__ float SumOverBlock(float value) {
  __shared__ float warp_sums[kMaxWarps];
#pragma unroll
  for (int offset = kWarpSize / 2; offset > 0; offset /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, offset);
  }
  if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (unsigned warp = 0; warp < kMaxWarps; ++warp) {
    if (warp * kWarpSize < blockDim.x) sum += warp_sums[warp];
  }
  return sum;
}

// A block keeps one row in registers.
template <int kOctets>
__global__ void __launch_bounds__(kMaxThreads)
    NormKernel(const Addends branch, const AddRmsNormArgs args) {
  // With few rows, the weights come from DRAM while earlier kernels run. With
  // many they are in cache, and the registers are better spent on occupancy.
  constexpr bool kEarlyWeights = kOctets < kMaxOctets;
  const int row = blockIdx.x;
  const bool has_residual = args.residual.data != nullptr;
  uint16_t* residual = args.residual.Row<uint16_t>(row);
  int cols[kOctets];
  bool inside[kOctets];
  Octet weights[kOctets];
  AllowNextKernel();
#pragma unroll
  for (int i = 0; i < kOctets; ++i) {
    const int col = (i * blockDim.x + threadIdx.x) * kOctet;
    inside[i] = col < args.out.cols;
    cols[i] = inside[i] ? col : 0;
    if (kEarlyWeights) weights[i] = LoadOctet(args.norm.weight + cols[i]);
  }
  const float inverse_cols = 1.0F / args.out.cols;
  WaitForEarlierKernels();

  uint4 earlier[kOctets] = {};
#pragma unroll
  for (int i = 0; i < kOctets; ++i) {
    if (has_residual && inside[i]) earlier[i] = LoadPacked(residual + cols[i]);
  }
  Octet values[kOctets];
  LoadAddends(branch, row, cols, values);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kOctets; ++i) {
    if (!inside[i]) continue;
    values[i] += Unpack(earlier[i]);
    squares += values[i].SumOfSquares();
    if (has_residual) StoreOctet(residual + cols[i], values[i]);
  }
  const float scale =
      rsqrtf(SumOverBlock(squares) * inverse_cols + args.norm.epsilon);
#pragma unroll
  for (int i = 0; i < kOctets; ++i) {
    if (!inside[i]) continue;
    if (!kEarlyWeights) weights[i] = LoadOctet(args.norm.weight + cols[i]);
#pragma unroll
    for (int j = 0; j < kOctet; ++j)
      values[i].at[j] *= scale * weights[i].at[j];
    StoreOctet(args.out.Row<uint16_t>(row) + cols[i], values[i]);
  }
}

}  // namespace

void NormalizeRows(CudaDevice& device, const Addends& branch,
                   const AddRmsNormArgs& args) {
  constexpr int kMaxCols = kMaxThreads * kMaxOctets * kOctet;
  const int rows = args.out.rows;
  const int cols = args.out.cols;
  if (cols > kMaxCols) {
    device.Fail(InvalidArgument("The CUDA backend serves hidden sizes up to ",
                                kMaxCols, ", not ", cols));
    return;
  }
  int octets = rows <= 128 ? 1 : rows <= 512 ? 2 : kMaxOctets;
  while (octets * kMaxThreads * kOctet < cols) octets *= 2;
  const int threads = RoundUp(CeilDiv(cols, octets * kOctet), kWarpSize);
  Launch(device, "RmsNorm",
         octets == 1   ? NormKernel<1>
         : octets == 2 ? NormKernel<2>
                       : NormKernel<kMaxOctets>,
         {.grid = dim3(rows), .block = dim3(threads)}, branch, args);
}

}  // namespace quire::cuda
