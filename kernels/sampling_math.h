// The arithmetic of sampling that both backends share.

#ifndef QUIRE_KERNELS_SAMPLING_MATH_H_
#define QUIRE_KERNELS_SAMPLING_MATH_H_

#include <cstdint>

#include "kernels/slots.h"

namespace quire {

// SplitMix64: the `counter`th output of the generator seeded with `key`.
constexpr uint64_t RandomBits(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

constexpr uint64_t NoiseKey(uint64_t seed, int32_t choice) {
  return RandomBits(RandomBits(seed, 0), choice);
}

// `output_index` counts generated tokens, from 0.
constexpr uint64_t DrawKey(uint64_t noise_key, int32_t output_index) {
  return RandomBits(noise_key, output_index);
}

// A u in (0, 1); the token's Gumbel noise is -log(-log1p(-u)). Small values of
// u decide a draw, and floats are finest there.
constexpr float NoiseUniform(uint64_t draw_key, int32_t token) {
  const auto bits = static_cast<uint32_t>(RandomBits(draw_key, token) >> 32);
  const float u = (static_cast<float>(bits) + 0.5F) * 0x1p-32F;
  return u < 1 ? u : 1 - 0x1p-24F;
}

// For a token that is in the prompt or the output, `output_count` times in the
// output.
constexpr float Penalize(float logit, const SamplingState& state,
                         int32_t output_count) {
  logit = logit > 0 ? logit / state.repetition_penalty
                    : logit * state.repetition_penalty;
  if (output_count == 0) return logit;
  return logit - state.frequency_penalty * static_cast<float>(output_count) -
         state.presence_penalty;
}

}  // namespace quire

#endif  // QUIRE_KERNELS_SAMPLING_MATH_H_
