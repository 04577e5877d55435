#include "tests/kernels/support/sequences.h"

#include <algorithm>
#include <cstddef>

#include "common/integer_math.h"
#include "kernels/sampling_math.h"
#include "kernels/step_logic.h"

namespace quire {
namespace {

SamplingState ToState(const SamplingParams& params) {
  return {.noise_key = NoiseKey(params.seed, params.choice),
          .temperature = params.temperature,
          .top_k = params.top_k,
          .top_p = params.top_p,
          .min_p = params.min_p,
          .repetition_penalty = params.repetition_penalty,
          .frequency_penalty = params.frequency_penalty,
          .presence_penalty = params.presence_penalty,
          .min_tokens = params.min_tokens,
          .num_biases = static_cast<int32_t>(params.logit_bias.size()),
          .num_stop_tokens = static_cast<int32_t>(params.stop_tokens.size())};
}

SequenceState ToState(const TestSequence& sequence, int max_model_len) {
  const auto length = static_cast<int32_t>(sequence.tokens.size());
  return {.length = length,
          .computed = sequence.computed,
          .prompt_length =
              sequence.prompt_length < 0 ? length : sequence.prompt_length,
          .max_length =
              sequence.max_length < 0 ? max_model_len : sequence.max_length,
          .num_drafts = static_cast<int32_t>(sequence.drafts.size())};
}

// Appends `values` as a row of `width` elements.
template <typename T>
void AppendRow(std::vector<T>& table, const std::vector<T>& values,
               size_t width) {
  if (values.size() > width) {
    OrDie(absl::InvalidArgumentError("a sequence does not fit its slot"));
  }
  table.insert(table.end(), values.begin(), values.end());
  table.resize(table.size() + width - values.size());
}

}  // namespace

TestSlots::TestSlots(Device& device, const std::vector<TestSequence>& contents,
                     int max_model_len, int block_size) {
  const int max_blocks = CeilDiv(max_model_len, block_size);
  std::vector<SequenceState> all_sequences;
  std::vector<SamplingState> all_sampling;
  std::vector<int32_t> all_tokens;
  std::vector<int32_t> all_blocks;
  std::vector<TokenBias> all_biases;
  std::vector<int32_t> all_stop_tokens;
  for (const TestSequence& sequence : contents) {
    all_sequences.push_back(ToState(sequence, max_model_len));
    all_sampling.push_back(ToState(sequence.sampling));
    AppendRow(all_tokens, sequence.tokens, sequence.tokens.size());
    AppendRow(
        all_tokens, sequence.drafts,
        std::max<int64_t>(max_model_len - std::ssize(sequence.tokens), 0));
    AppendRow(all_blocks, sequence.blocks, max_blocks);
    AppendRow(all_biases, sequence.sampling.logit_bias, kMaxLogitBiases);
    AppendRow(all_stop_tokens, sequence.sampling.stop_tokens, kMaxStopTokens);
  }
  if (all_tokens.size() != contents.size() * max_model_len) {
    OrDie(absl::InvalidArgumentError("a sequence exceeds max_model_len"));
  }
  sequences = {device, all_sequences};
  sampling = {device, all_sampling};
  tokens = {device, all_tokens};
  blocks = {device, all_blocks};
  biases = {device, all_biases};
  stop_tokens = {device, all_stop_tokens};
  table = {sequences.data(), sampling.data(), tokens.data(),
           blocks.data(),    biases.data(),   stop_tokens.data(),
           max_model_len,    max_blocks,      block_size};
}

TestBatch::TestBatch(Device& device, const std::vector<StepRow>& plan) {
  BatchShape shape;
  std::vector<BatchRow> laid_out;
  for (const StepRow& row : plan) {
    laid_out.push_back({row.slot, shape.num_tokens, row.num_tokens,
                        shape.num_samples, row.num_samples});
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
  rows = {device, laid_out};
  spans = {device, shape.num_sequences};
  tokens = {device, shape.num_tokens};
  positions = {device, shape.num_tokens};
  cache_indices = {device, shape.num_tokens};
  samples = {device, shape.num_samples};
  sample_tokens = {device, shape.num_samples};
  batch = {shape,          rows.data(),         spans.data(),
           tokens.data(),  positions.data(),    cache_indices.data(),
           samples.data(), sample_tokens.data()};
}

void TestBatch::PrepareOnHost(const TestSlots& slots,
                              int32_t mask_token) const {
  auto slot_sequences = slots.sequences.Read();
  auto slot_tokens = slots.tokens.Read();
  auto slot_blocks = slots.blocks.Read();
  SlotTable table = slots.table;
  table.sequences = slot_sequences.data();
  table.tokens = slot_tokens.data();
  table.blocks = slot_blocks.data();

  std::vector<SequenceSpan> new_spans;
  std::vector<int32_t> new_tokens(tokens.size());
  std::vector<int32_t> new_positions(tokens.size());
  std::vector<int32_t> new_cache_indices(tokens.size());
  std::vector<SampleRow> new_samples(samples.size());
  std::vector<int32_t> new_sample_tokens(samples.size());
  const Batch host{.tokens = new_tokens.data(),
                   .positions = new_positions.data(),
                   .cache_indices = new_cache_indices.data(),
                   .samples = new_samples.data(),
                   .sample_tokens = new_sample_tokens.data()};
  for (const BatchRow& row : rows.Read()) {
    new_spans.push_back(ClampRow(table, row, mask_token));
    for (int i = 0; i < row.num_tokens; ++i) {
      PrepareToken(table, host, row, new_spans.back(), mask_token, i);
    }
  }
  spans.Write(new_spans);
  tokens.Write(new_tokens);
  positions.Write(new_positions);
  cache_indices.Write(new_cache_indices);
  samples.Write(new_samples);
  sample_tokens.Write(new_sample_tokens);
}

}  // namespace quire
