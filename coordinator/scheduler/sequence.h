// The unit of scheduling, and what a step did to it.

#ifndef QUIRE_COORDINATOR_SCHEDULER_SEQUENCE_H_
#define QUIRE_COORDINATOR_SCHEDULER_SEQUENCE_H_

#include <array>
#include <cstdint>
#include <vector>

#include "common/step.h"
#include "coordinator/adapters/served_adapter.h"
#include "coordinator/cache/key_chain.h"

namespace quire {

// Unique, and rising in order of arrival.
using SequenceId = uint64_t;

// One choice of a request. This is all that it takes to resume it, on any
// group.
struct Sequence {
  SequenceId id = 0;
  int64_t priority = 0;
  std::vector<int32_t> tokens;  // The prompt, then every committed token.
  int32_t prompt_length = 0;
  int32_t max_length = 0;  // More than tokens.size(); at most max_model_len.
  SamplingParams sampling;
  std::vector<int32_t> end_tokens;  // Sorted. Generating one ends the sequence.
  KeyChain keys;                    // May already cover some of `tokens`.
  // With this, `tokens` and the lengths begin with placeholders: see Admission.
  AdapterPtr prompt_adapter;
  AdapterPtr lora;

  // The rest is the scheduler's record.
  int32_t cached_tokens = -1;  // Real ones, at the first admission, or -1.
  std::vector<PositionLogprobs> prompt_logprobs;  // Until the first token.
  int32_t furthest_computed = 0;                  // In any admission.
  // Group failures with a row of this sequence in flight, since
  // `furthest_computed` last grew.
  int32_t deaths = 0;

  int32_t length() const { return static_cast<int32_t>(tokens.size()); }
  int32_t num_virtual() const { return NumVirtualTokens(prompt_adapter); }
};

// A sequence with this many deaths runs alone until it makes progress, so that
// the next one, if any, is known to be its own.
inline constexpr int32_t kDeathsToIsolate = 2;

enum class SequenceEnd : uint8_t { kNone, kEndToken, kLength, kBadLogits };

struct SequenceUpdate {
  SequenceId id = 0;
  std::vector<int32_t> tokens;  // Empty only with kBadLogits.
  std::vector<PositionLogprobs> logprobs;
  std::vector<PositionLogprobs> prompt_logprobs;  // With the first token.
  int32_t cached_tokens = 0;
  SequenceEnd end = SequenceEnd::kNone;
};

// What the next plan has room for.
struct DraftRoom {
  int32_t num_decoding = 0;
  int32_t max_draft_length = 0;
};

// The work in a step, and how its drafts fared.
struct StepSummary {
  int32_t num_decoding = 0;  // Rows.
  int32_t draft_length = 0;  // As planned for each of those rows.
  int32_t prefill_tokens = 0;
  // Decoding rows, by the number of drafts that they accepted. Leaves out the
  // rows whose results were dropped.
  std::array<int32_t, kMaxDraftTokens + 1> rows_by_accepted{};
  int32_t drafted_rows = 0;  // Rows that verified at least one draft.
  int32_t verified_drafts = 0;

  int32_t num_tokens() const {
    return prefill_tokens + (num_decoding * (1 + draft_length));
  }
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_SCHEDULER_SEQUENCE_H_
