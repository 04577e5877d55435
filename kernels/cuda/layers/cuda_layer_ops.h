#ifndef QUIRE_KERNELS_CUDA_LAYERS_CUDA_LAYER_OPS_H_
#define QUIRE_KERNELS_CUDA_LAYERS_CUDA_LAYER_OPS_H_

#include <functional>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "kernels/cuda/device/cuda_device.h"
#include "kernels/cuda/layers/matmul_plan.h"
#include "kernels/layer_ops.h"

namespace quire::cuda {

// Gives a valid plan, or none for cuBLAS. Tests and tuning supply their own.
using MatmulPlanner = std::function<std::optional<MatmulPlan>(
    const MatmulShape&, const DeviceTraits&)>;

absl::StatusOr<std::unique_ptr<LayerOps>> CreateLayerOps(
    CudaDevice& device, MatmulPlanner planner = PlanMatmul);

}  // namespace quire::cuda

#endif  // QUIRE_KERNELS_CUDA_LAYERS_CUDA_LAYER_OPS_H_
