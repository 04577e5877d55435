#ifndef QUIRE_KERNELS_CPU_CPU_ATTENTION_H_
#define QUIRE_KERNELS_CPU_CPU_ATTENTION_H_

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/attention.h"
#include "kernels/cpu/thread_pool.h"

namespace quire::cpu {

absl::StatusOr<std::unique_ptr<Attention>> CreateAttention(
    const AttentionSpec& spec, ThreadPool& pool);

}  // namespace quire::cpu

#endif  // QUIRE_KERNELS_CPU_CPU_ATTENTION_H_
