// The passes over the logits from which cuda_sampler.cc builds a Sampler.
// docs/kernels/sampling.md explains them.

#ifndef QUIRE_KERNELS_CUDA_SAMPLING_PASSES_H_
#define QUIRE_KERNELS_CUDA_SAMPLING_PASSES_H_

#include <cstdint>

#include "common/integer_math.h"
#include "kernels/communicator.h"
#include "kernels/cuda/device/cuda_device.h"
#include "kernels/sampler.h"

namespace quire::cuda {

inline constexpr int kTileSize = 128;
inline constexpr int kRadixBins = 256;
// Keeps a row's total weight within 63 bits.
inline constexpr int kMaxVocabulary = 1 << 22;

// A value and a token id, packed so that the greater value, and then the lower
// id, compares greater. 0 is no candidate. This is the type of CUDA's atomics.
using Candidate = unsigned long long;

// One rank's logits.
struct TiledLogits {
  const float* values = nullptr;
  int64_t stride = 0;
  int rows = 0;
  int count = 0;
  int first_token = 0;
  uint32_t* tile_maxima = nullptr;  // [rows, tiles]; keys, from LaunchScan.

  constexpr int num_tiles() const { return CeilDiv(count, kTileSize); }
  constexpr uint32_t* MaximaOf(int64_t row) const {
    return tile_maxima + row * num_tiles();
  }
};

// A row's search for the least key that its filters keep.
struct Cutoff {
  uint32_t floor;      // The answer so far: no lesser key is kept.
  uint32_t prefix;     // The digits that the current filter has settled.
  uint64_t remaining;  // Weight still to keep, of the keys with that prefix.
};

struct SamplingPass {
  TiledLogits logits;
  SlotTable slots;
  const SampleRow* rows = nullptr;
  SamplingStages stages;
  int num_ranks = 1;
  // This rank's best logit and best noisy score, [rows]. Zero between calls.
  Candidate* peaks = nullptr;
  Candidate* draws = nullptr;
  // Those of every rank, [ranks, rows].
  const Candidate* all_peaks = nullptr;
  const Candidate* all_draws = nullptr;
  Cutoff* cutoffs = nullptr;       // [rows]
  uint64_t* histograms = nullptr;  // [rows, kRadixBins]

  constexpr bool filtered() const { return stages.top_k || stages.top_p; }
};

// One rank's share of a row's logprobs.
struct LogprobPart {
  Candidate top[kMaxTopLogprobs];
  float max;
  float sum;  // Of exp(logit - max).
  int32_t num_greater;
};

struct LogprobPass {
  TiledLogits logits;
  const int32_t* tokens = nullptr;
  int num_top = 0;
  int num_ranks = 1;
  float* chosen = nullptr;                 // [rows]; the scored token's logit.
  LogprobPart* parts = nullptr;            // [rows]
  const LogprobPart* all_parts = nullptr;  // [ranks, rows]
  LogprobRecord* out = nullptr;
};

// Copies the logits with bias, ban and penalties applied.
void LaunchAdjust(CudaDevice& device, const SamplingPass& pass, float* out,
                  int64_t out_stride);
// Fills the tile maxima and, unless null, `peaks`.
void LaunchScan(CudaDevice& device, const TiledLogits& logits,
                Candidate* peaks);
// Fills `cutoffs`, with four all-reduces for each of top-k and top-p.
void FindCutoffs(CudaDevice& device, const SamplingPass& pass,
                 Communicator& communicator);
// Fills `draws`.
void LaunchDraw(CudaDevice& device, const SamplingPass& pass);
// Writes the tokens, and clears `peaks` and `draws`.
void LaunchFinish(CudaDevice& device, const SamplingPass& pass,
                  int32_t* tokens);

// Fills `chosen`, with 0 where another rank has the token.
void LaunchPickChosen(CudaDevice& device, const LogprobPass& pass);
// Fills `parts`.
void LaunchSummarize(CudaDevice& device, const LogprobPass& pass);
// Fills `out`.
void LaunchMergeParts(CudaDevice& device, const LogprobPass& pass);

}  // namespace quire::cuda

#endif  // QUIRE_KERNELS_CUDA_SAMPLING_PASSES_H_
