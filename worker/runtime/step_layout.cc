#include "worker/runtime/step_layout.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "common/integer_math.h"
#include "common/status.h"

namespace quire {
namespace {

absl::Status CheckRows(std::span<const StepRow> rows, const StepLimits& limits,
                       SlotStore& slots) {
  std::vector<bool> seen(limits.max_sequences);
  int64_t tokens = 0;
  int64_t samples = 0;
  for (const StepRow& row : rows) {
    if (slots.Find(row.slot) == nullptr || seen[row.slot]) {
      return InvalidArgument("slot ", row.slot, " is free, or has two rows");
    }
    seen[row.slot] = true;
    if (row.num_tokens < 1 || row.num_samples < 0 ||
        row.num_samples > limits.max_drafts + 1 ||
        (row.num_samples > 1 && row.num_samples != row.num_tokens)) {
      return InvalidArgument("slot ", row.slot, " has a row of ",
                             row.num_tokens, " tokens and ", row.num_samples,
                             " samples");
    }
    tokens += row.num_tokens;
    samples += row.num_samples;
  }
  if (tokens > limits.max_tokens || samples > limits.max_samples) {
    return InvalidArgument("the rows have ", tokens, " tokens and ", samples,
                           " samples; the limits are ", limits.max_tokens,
                           " and ", limits.max_samples);
  }
  return absl::OkStatus();
}

void Append(const StepRow& row, std::vector<BatchRow>& rows,
            BatchShape& shape) {
  rows.push_back({.slot = row.slot,
                  .first_token = shape.num_tokens,
                  .num_tokens = row.num_tokens,
                  .first_sample = shape.num_samples,
                  .num_samples = row.num_samples});
  ++shape.num_sequences;
  shape.num_tokens += row.num_tokens;
  shape.num_samples += row.num_samples;
  if (row.num_tokens <= kMaxShortQuery) {
    ++shape.num_short_sequences;
    shape.max_short_query = std::max(shape.max_short_query, row.num_tokens);
  } else {
    shape.max_long_query = std::max(shape.max_long_query, row.num_tokens);
  }
}

void AppendRow(const StepRow& row, StepLayout& layout) {
  Append(row, layout.rows, layout.shape.target);
  if (row.num_samples > 1) {
    Append({row.slot, row.num_tokens, row.num_samples - 1}, layout.draft_rows,
           layout.shape.draft);
  }
}

void Include(const SamplingStages& more, SamplingStages& stages) {
  stages.adjust |= more.adjust;
  stages.noise |= more.noise;
  stages.min_p |= more.min_p;
  stages.top_k |= more.top_k;
  stages.top_p |= more.top_p;
}

// Returns how many of the row's tokens are followed by a prompt token.
int ScorePrompt(const BatchRow& row, HostSlot& slot,
                std::vector<int32_t>& scored_tokens) {
  const int64_t next = slot.prompt_position + 1;
  const auto count = static_cast<int>(
      std::clamp<int64_t>(std::ssize(slot.prompt) - next, 0, row.num_tokens));
  slot.prompt_position += row.num_tokens;
  if (count > 0) {
    scored_tokens.resize(row.first_token, kNone);
    scored_tokens.insert(scored_tokens.end(), slot.prompt.begin() + next,
                         slot.prompt.begin() + next + count);
  }
  return count;
}

// Graphs serve batches whose rows are alike, and sample after every token.
void PadForGraph(std::span<const StepRow> rows, const StepLimits& limits,
                 StepLayout& layout) {
  const int length = rows.front().num_tokens;
  layout.graphed =
      limits.graphs && layout.scored_tokens.empty() &&
      std::all_of(rows.begin(), rows.end(), [=](const StepRow& row) {
        return row.num_tokens == length && row.num_samples == length;
      });
  if (!layout.graphed) return;
  const int padded = std::min({PaddedSequences(static_cast<int>(rows.size())),
                               limits.max_sequences, limits.max_tokens / length,
                               limits.max_samples / length});
  while (std::ssize(layout.rows) < padded) {
    AppendRow({kNone, length, length}, layout);
  }
}

}  // namespace

int PaddedSequences(int count) {
  if (count <= 8) {
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(count)));
  }
  if (count <= 32) return RoundUp(count, 8);
  return RoundUp(count, count <= 128 ? 16 : 32);
}

StepShape DecodeShape(int num_sequences) {
  return {.target = {.num_sequences = num_sequences,
                     .num_tokens = num_sequences,
                     .num_samples = num_sequences,
                     .num_short_sequences = num_sequences,
                     .max_short_query = 1}};
}

absl::StatusOr<StepLayout> LayOutStep(std::span<const StepRow> rows,
                                      const StepLimits& limits,
                                      SlotStore& slots) {
  QUIRE_RETURN_IF_ERROR(CheckRows(rows, limits, slots));
  StepLayout layout;
  if (rows.empty()) return layout;

  std::vector<int> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  const auto group = [&](int index) {
    if (rows[index].num_samples > 1) return 0;
    return rows[index].num_tokens <= kMaxShortQuery ? 1 : 2;
  };
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return group(a) < group(b); });

  for (const int index : order) {
    const StepRow& row = rows[index];
    HostSlot& slot = *slots.Find(row.slot);
    AppendRow(row, layout);
    if (row.num_samples > 0) {
      Include(slot.stages, layout.shape.stages);
      layout.logprobs = std::max(layout.logprobs, slot.logprobs);
    }
    layout.reports.push_back(
        {.plan_index = index,
         .logprobs = slot.logprobs,
         .prompt_logprobs = slot.prompt_logprobs,
         .num_scored =
             ScorePrompt(layout.rows.back(), slot, layout.scored_tokens)});
  }
  PadForGraph(rows, limits, layout);
  return layout;
}

}  // namespace quire
