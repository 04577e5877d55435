// Stateless, vocabulary-parallel sampling.

#ifndef QUIRE_KERNELS_SAMPLER_H_
#define QUIRE_KERNELS_SAMPLER_H_

#include <compare>
#include <cstdint>

#include "common/step.h"
#include "kernels/batch.h"
#include "kernels/communicator.h"
#include "kernels/matrix.h"
#include "kernels/slots.h"

namespace quire {

// The tokens that one rank scores. A rank may have none.
struct VocabShard {
  int first = 0;
  int count = 0;
  int width =
      0;  // Columns of the logits: `count` and then padding, never read.
};

struct SamplerSpec {
  VocabShard vocab;
  int max_rows = 0;
  int num_ranks = 1;
};

// The stages that some row of the batch needs. The rest are skipped for every
// row, whatever the slots say, so none at all is a plain argmax. Turning on a
// stage that a row does not need never changes its token.
struct SamplingStages {
  bool adjust = false;  // Bias, ban on stop tokens, penalties.
  bool noise = false;   // Temperature.
  bool min_p = false;
  bool top_k = false;
  bool top_p = false;

  auto operator<=>(const SamplingStages&) const = default;
};

struct SampleArgs {
  Matrix logits;  // float32 [rows, vocab.width]; left as they are.
  const SampleRow* rows = nullptr;
  SamplingStages stages;
  // Out, the same on every rank. kNone for a dead row, and for one whose logits
  // have NaN or +inf, or nothing above -inf.
  int32_t* tokens = nullptr;
};

struct LogprobRecord {
  float logprob = 0;
  int32_t rank = 0;  // 1 + the number of tokens with a greater logit.
  TokenLogprob top[kMaxTopLogprobs];  // Most likely first; ties by lower id.
};

struct LogprobArgs {
  Matrix logits;
  const int32_t* tokens = nullptr;  // The one to score in each row, or kNone.
  int num_top = 0;                  // Entries of `top` to fill.
  LogprobRecord* out = nullptr;     // Valid on rank 0.
};

// With x the logits after the adjustments of SamplingParams, as in vLLM (the
// repetition penalty counts the prompt; the other two only the output):
//   - below kGreedyTemperature the token is argmax x;
//   - otherwise z = x / temperature. Min-p keeps z >= max z + log(min_p). Top-k
//     keeps the k greatest. Top-p keeps the fewest greatest whose share of what
//     is left reaches top_p. Tokens tied with the last one kept are kept too.
//     The token is the argmax of z + Gumbel noise (kernels/sampling_math.h)
//     among those kept.
// A tied argmax goes to the lowest id. The number of collectives depends on the
// stages and the number of rows alone.
class Sampler {
 public:
  virtual ~Sampler() = default;

  virtual void Sample(const SlotTable& slots, const SampleArgs& args,
                      Communicator& communicator) = 0;
  virtual void Logprobs(const LogprobArgs& args,
                        Communicator& communicator) = 0;
};

}  // namespace quire

#endif  // QUIRE_KERNELS_SAMPLER_H_
