// The step ops, one sequence or token at a time. They are constexpr so that
// CUDA kernels can call them: both backends only supply the loops.

#ifndef QUIRE_KERNELS_STEP_LOGIC_H_
#define QUIRE_KERNELS_STEP_LOGIC_H_

#include <algorithm>
#include <cstdint>

#include "kernels/batch.h"
#include "kernels/slots.h"
#include "kernels/step_ops.h"

namespace quire {

constexpr SequenceSpan ClampRow(const SlotTable& slots, const BatchRow& row,
                                int32_t mask_token) {
  SequenceSpan span{.slot = row.slot, .first_token = row.first_token};
  if (row.slot == kNone) return span;
  const SequenceState& state = slots.sequences[row.slot];
  if (state.length >= state.max_length) return span;
  // A draft block ignores the request's own limit: its rows see each other, so
  // a shorter block would draft other tokens.
  const int32_t end =
      mask_token != kNone
          ? slots.max_model_len
          : std::min(state.length + state.num_drafts, state.max_length - 1);
  span.num_queries = std::clamp(end - state.computed, 0, row.num_tokens);
  if (span.num_queries > 0) span.context = state.computed + span.num_queries;
  return span;
}

// Fills the batch's entries for token `index` of a row.
constexpr void PrepareToken(const SlotTable& slots, const Batch& batch,
                            const BatchRow& row, const SequenceSpan& span,
                            int32_t mask_token, int32_t index) {
  const int32_t at = row.first_token + index;
  const bool live = index < span.num_queries;
  const int32_t position = live ? span.context - span.num_queries + index : 0;
  batch.positions[at] = position;
  if (live) {
    const bool masked = mask_token != kNone && index > 0;
    batch.tokens[at] = masked ? mask_token : slots.TokensOf(row.slot)[position];
    const int32_t block = slots.BlocksOf(row.slot)[position / slots.block_size];
    batch.cache_indices[at] =
        block * slots.block_size + position % slots.block_size;
  } else {
    batch.tokens[at] = 0;
    batch.cache_indices[at] = kNone;
  }
  const int32_t sample =
      index - (mask_token != kNone ? 1 : row.num_tokens - row.num_samples);
  if (sample >= 0 && sample < row.num_samples) {
    batch.sample_tokens[row.first_sample + sample] = at;
    batch.samples[row.first_sample + sample] =
        live ? SampleRow{row.slot, position + 1} : SampleRow{};
  }
}

constexpr RowOutcome CommitRow(const SlotTable& slots, const BatchRow& row,
                               const SequenceSpan& span,
                               const int32_t* sampled) {
  RowOutcome outcome;
  if (span.num_queries == 0) return outcome;
  SequenceState& state = slots.sequences[row.slot];
  state.num_drafts = 0;
  const int32_t live_samples =
      span.num_queries - (row.num_tokens - row.num_samples);
  if (live_samples <= 0 || span.context - live_samples + 1 != state.length) {
    state.computed = std::min(span.context, state.length - 1);
    return outcome;
  }
  outcome.num_drafts = live_samples - 1;
  int32_t* next = slots.TokensOf(row.slot) + state.length;
  for (int32_t i = 0; i < live_samples; ++i) {
    const int32_t token = sampled[row.first_sample + i];
    if (token == kNone) {
      outcome.failed = 1;
      break;
    }
    const bool accepted = i < outcome.num_drafts && next[i] == token;
    next[i] = token;
    ++outcome.num_committed;
    if (!accepted) break;
  }
  state.length += outcome.num_committed;
  state.computed = state.length - 1;
  if (outcome.failed != 0) state.max_length = state.length;
  return outcome;
}

// How many of `wanted` drafts could be verified before the sequence's limit.
constexpr int32_t DraftRoom(const SequenceState& state, int32_t wanted) {
  return std::clamp(state.max_length - 1 - state.length, 0, wanted);
}

constexpr void StoreRowDrafts(const SlotTable& slots,
                              const StoreDraftsArgs& args,
                              const BatchRow& row) {
  if (row.slot == kNone) return;
  SequenceState& state = slots.sequences[row.slot];
  int32_t* next = slots.TokensOf(row.slot) + state.length;
  const int32_t room = DraftRoom(state, row.num_samples);
  int32_t count = 0;
  for (; count < room; ++count) {
    const int32_t id = args.drafted[row.first_sample + count];
    if (id == kNone) break;
    next[count] = args.id_offsets == nullptr ? id : id + args.id_offsets[id];
  }
  state.num_drafts = count;
}

// Ranks the match that ends just before `follower`, for 0 < follower < length.
// The highest score wins, and 0 is no match.
constexpr int64_t NgramScore(const int32_t* tokens, int32_t length,
                             const NgramArgs& args, int32_t follower) {
  int32_t matched = 0;
  while (matched < args.max_match && matched < follower &&
         tokens[follower - 1 - matched] == tokens[length - 1 - matched]) {
    ++matched;
  }
  return matched < args.min_match ? 0 : int64_t{matched} << 32 | follower;
}

// The copy may run into its own output, which continues a repeating pattern.
constexpr void StoreNgramDrafts(const SlotTable& slots, const BatchRow& row,
                                int64_t best_score) {
  SequenceState& state = slots.sequences[row.slot];
  int32_t* tokens = slots.TokensOf(row.slot);
  const auto follower = static_cast<int32_t>(best_score & 0x7FFFFFFF);
  state.num_drafts =
      best_score == 0 ? 0 : DraftRoom(state, row.num_samples - 1);
  for (int32_t i = 0; i < state.num_drafts; ++i) {
    tokens[state.length + i] = tokens[follower + i];
  }
}

}  // namespace quire

#endif  // QUIRE_KERNELS_STEP_LOGIC_H_
