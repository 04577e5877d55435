#ifndef QUIRE_KERNELS_CPU_CPU_SAMPLER_H_
#define QUIRE_KERNELS_CPU_CPU_SAMPLER_H_

#include <memory>

#include "kernels/cpu/thread_pool.h"
#include "kernels/sampler.h"

namespace quire::cpu {

std::unique_ptr<Sampler> CreateSampler(const SamplerSpec& spec,
                                       ThreadPool& pool);

}  // namespace quire::cpu

#endif  // QUIRE_KERNELS_CPU_CPU_SAMPLER_H_
