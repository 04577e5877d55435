#ifndef QUIRE_KERNELS_CUDA_LAYERS_CUDA_LAYER_OPS_H_
#define QUIRE_KERNELS_CUDA_LAYERS_CUDA_LAYER_OPS_H_

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cuda/device/cuda_device.h"
#include "kernels/layer_ops.h"

namespace quire::cuda {

absl::StatusOr<std::unique_ptr<LayerOps>> CreateLayerOps(CudaDevice& device);

}  // namespace quire::cuda

#endif  // QUIRE_KERNELS_CUDA_LAYERS_CUDA_LAYER_OPS_H_
