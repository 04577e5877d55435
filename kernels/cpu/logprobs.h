#ifndef QUIRE_KERNELS_CPU_LOGPROBS_H_
#define QUIRE_KERNELS_CPU_LOGPROBS_H_

#include "kernels/cpu/thread_pool.h"
#include "kernels/sampler.h"

namespace quire::cpu {

// Sampler::Logprobs, in two collectives.
void ComputeLogprobs(const VocabShard& vocab, const LogprobArgs& args,
                     Communicator& communicator, ThreadPool& pool);

}  // namespace quire::cpu

#endif  // QUIRE_KERNELS_CPU_LOGPROBS_H_
