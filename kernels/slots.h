// The state of running sequences, which lives on the device.

#ifndef QUIRE_KERNELS_SLOTS_H_
#define QUIRE_KERNELS_SLOTS_H_

#include <cstdint>

#include "common/step.h"

namespace quire {

struct SequenceState {
  int32_t length = 0;    // Committed tokens, the prompt included.
  int32_t computed = 0;  // Leading tokens whose KV is in the cache.
  int32_t prompt_length = 0;
  int32_t max_length = 0;
  int32_t num_drafts = 0;  // Unverified tokens stored after the committed.
};

// SamplingParams in a fixed size.
struct SamplingState {
  uint64_t noise_key = 0;  // From NoiseKey().
  float temperature = 0;
  int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  int32_t min_tokens = 0;
  int32_t num_biases = 0;
  int32_t num_stop_tokens = 0;
};

// Arrays in device memory, indexed by slot.
struct SlotTable {
  SequenceState* sequences = nullptr;
  SamplingState* sampling = nullptr;
  int32_t* tokens = nullptr;       // [slots, max_model_len]
  int32_t* blocks = nullptr;       // [slots, max_blocks]
  TokenBias* biases = nullptr;     // [slots, kMaxLogitBiases]
  int32_t* stop_tokens = nullptr;  // [slots, kMaxStopTokens]
  int32_t max_model_len = 0;
  int32_t max_blocks = 0;
  int32_t block_size = 0;

  constexpr int32_t* TokensOf(int64_t slot) const {
    return tokens + slot * max_model_len;
  }
  // Entries past the sequence's end are stale, but inside the pool.
  constexpr int32_t* BlocksOf(int64_t slot) const {
    return blocks + slot * max_blocks;
  }
  constexpr TokenBias* BiasesOf(int64_t slot) const {
    return biases + slot * kMaxLogitBiases;
  }
  constexpr int32_t* StopTokensOf(int64_t slot) const {
    return stop_tokens + slot * kMaxStopTokens;
  }
};

}  // namespace quire

#endif  // QUIRE_KERNELS_SLOTS_H_
