// Runs a sampler on every rank of a group, on either backend.

#ifndef QUIRE_TESTS_KERNELS_SAMPLING_SAMPLER_GROUP_H_
#define QUIRE_TESTS_KERNELS_SAMPLING_SAMPLER_GROUP_H_

#include <cstdint>
#include <vector>

#include "kernels/sampler.h"
#include "tests/kernels/sampling/reference.h"

namespace quire {

struct SamplerGroup {
  bool on_gpu = false;
  // The first two ranks share the vocabulary, and any others have no tokens.
  int num_ranks = 1;

  bool available() const;

  // Also checks that the ranks agree, that the logits are left as they were,
  // and that a second call gives the same, from a graph where there can be one.
  std::vector<int32_t> Sample(const std::vector<SamplingCase>& cases,
                              SamplingStages stages) const;
  std::vector<LogprobRecord> Logprobs(const std::vector<SamplingCase>& cases,
                                      const std::vector<int32_t>& tokens,
                                      int num_top) const;
};

}  // namespace quire

#endif  // QUIRE_TESTS_KERNELS_SAMPLING_SAMPLER_GROUP_H_
