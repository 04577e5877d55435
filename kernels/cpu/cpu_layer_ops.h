#ifndef QUIRE_KERNELS_CPU_CPU_LAYER_OPS_H_
#define QUIRE_KERNELS_CPU_CPU_LAYER_OPS_H_

#include <memory>

#include "kernels/cpu/thread_pool.h"
#include "kernels/layer_ops.h"

namespace quire::cpu {

std::unique_ptr<LayerOps> CreateLayerOps(ThreadPool& pool);

}  // namespace quire::cpu

#endif  // QUIRE_KERNELS_CPU_CPU_LAYER_OPS_H_
