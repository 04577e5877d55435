// Projections on Hopper. Each function takes a plan that is valid for it.

#ifndef QUIRE_KERNELS_CUDA_LAYERS_MATMUL_H_
#define QUIRE_KERNELS_CUDA_LAYERS_MATMUL_H_

#include "kernels/cuda/device/cuda_device.h"
#include "kernels/cuda/layers/matmul_plan.h"
#include "kernels/layer_ops.h"

namespace quire::cuda {

// With splits, `out` is the first of as many float32 matrices, one after
// another, and there is no bias.
void Matmul(CudaDevice& device, const MatmulPlan& plan, const Matrix& x,
            const Linear& linear, const Matrix& out);

// For plans without splits.
void MatmulAndGate(CudaDevice& device, const MatmulPlan& plan,
                   const GatedLinearArgs& args);

// For plans with `fuse_heads`.
void MatmulAndStoreHeads(CudaDevice& device, const MatmulPlan& plan,
                         const Matrix& x, const Linear& linear,
                         const QkNormRopeStoreArgs& args);

}  // namespace quire::cuda

#endif  // QUIRE_KERNELS_CUDA_LAYERS_MATMUL_H_
