// Sampling as its definition reads: in double precision, with a sort.

#ifndef QUIRE_TESTS_KERNELS_SAMPLING_REFERENCE_H_
#define QUIRE_TESTS_KERNELS_SAMPLING_REFERENCE_H_

#include <cstdint>
#include <vector>

#include "kernels/sampler.h"
#include "tests/kernels/support/sequences.h"

namespace quire {

// The next token of `sequence`, after its drafts if it has any.
struct SamplingCase {
  std::vector<float> logits;
  TestSequence sequence;
  bool dead = false;
};

std::vector<double> ReferenceProbabilities(const SamplingCase& row);
int32_t ReferenceToken(const SamplingCase& row);
LogprobRecord ReferenceLogprobs(const std::vector<float>& logits,
                                int32_t token);

}  // namespace quire

#endif  // QUIRE_TESTS_KERNELS_SAMPLING_REFERENCE_H_
