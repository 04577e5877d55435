#ifndef QUIRE_KERNELS_CPU_CPU_LORA_OPS_H_
#define QUIRE_KERNELS_CPU_CPU_LORA_OPS_H_

#include <memory>

#include "kernels/layer_ops.h"
#include "kernels/lora_ops.h"

namespace quire::cpu {

std::unique_ptr<LoraOps> CreateLoraOps(LayerOps& layers);

}  // namespace quire::cpu

#endif  // QUIRE_KERNELS_CPU_CPU_LORA_OPS_H_
