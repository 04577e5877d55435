#include "worker/runtime/step_outputs.h"

#include <cstddef>

#include "common/status.h"

namespace quire {
namespace {

constexpr int kNumArrays = 4;

template <typename T>
constexpr int64_t BytesOf(int64_t count) {
  return count * static_cast<int64_t>(sizeof(T));
}

int64_t OutputBytes(const StepLimits& limits) {
  return BytesOf<LogprobRecord>(limits.max_tokens + limits.max_samples) +
         BytesOf<int32_t>(limits.max_samples) +
         BytesOf<RowOutcome>(limits.max_sequences);
}

template <typename T>
T* Take(void*& next, int count) {
  T* array = static_cast<T*>(next);
  next = array + count;
  return array;
}

StepOutputs PlaceOutputs(void* next, const StepLimits& limits) {
  return {.prompt_logprobs = Take<LogprobRecord>(next, limits.max_tokens),
          .logprobs = Take<LogprobRecord>(next, limits.max_samples),
          .sampled = Take<int32_t>(next, limits.max_samples),
          .outcomes = Take<RowOutcome>(next, limits.max_sequences)};
}

PositionLogprobs ToPosition(int32_t token, const LogprobRecord& record,
                            int num_top) {
  return {.chosen = {token, record.logprob},
          .rank = record.rank,
          .top = {record.top, record.top + num_top}};
}

}  // namespace

StepOutputs StepOutputs::OnDevice(Arena& arena, const StepLimits& limits) {
  void* memory = arena.NewBytes(OutputBytes(limits));
  return memory == nullptr ? StepOutputs{} : PlaceOutputs(memory, limits);
}

absl::StatusOr<Download> Download::Create(Device& device,
                                          const StepLimits& limits) {
  Download download;
  QUIRE_ASSIGN_OR_RETURN(download.staging_,
                         device.AllocateStaging(BytesOf<CopyRange>(kNumArrays) +
                                                OutputBytes(limits)));
  void* next = download.staging_.get();
  download.ranges_ = Take<CopyRange>(next, kNumArrays);
  download.copy_ = PlaceOutputs(next, limits);
  return download;
}

void Download::Queue(Device& device, const StepOutputs& outputs,
                     const StepLayout& layout) {
  size_t count = 0;
  const auto add = [&]<typename T>(T* to, const T* from, int64_t size) {
    if (size > 0) ranges_[count++] = {to, from, BytesOf<T>(size)};
  };
  const BatchShape& shape = layout.shape.target;
  add(copy_.prompt_logprobs, outputs.prompt_logprobs,
      std::ssize(layout.scored_tokens));
  add(copy_.logprobs, outputs.logprobs,
      layout.logprobs >= 0 ? shape.num_samples : 0);
  add(copy_.sampled, outputs.sampled, shape.num_samples);
  add(copy_.outcomes, outputs.outcomes, shape.num_sequences);
  if (count > 0) device.Copy({ranges_, count});
}

std::vector<RowResult> Download::Read(const StepLayout& layout) const {
  std::vector<RowResult> results(layout.reports.size());
  for (size_t i = 0; i < results.size(); ++i) {
    const BatchRow& row = layout.rows[i];
    const RowReport& report = layout.reports[i];
    const RowOutcome& outcome = copy_.outcomes[i];
    RowResult& result = results[report.plan_index];
    result.num_drafts = outcome.num_drafts;
    result.failed = outcome.failed != 0;
    for (int j = 0; j < outcome.num_committed; ++j) {
      const int sample = row.first_sample + j;
      result.tokens.push_back(copy_.sampled[sample]);
      if (report.logprobs < 0) continue;
      result.logprobs.push_back(ToPosition(
          copy_.sampled[sample], copy_.logprobs[sample], report.logprobs));
    }
    for (int j = 0; j < report.num_scored; ++j) {
      const int token = report.first_scored + j;
      result.prompt_logprobs.push_back(ToPosition(layout.scored_tokens[token],
                                                  copy_.prompt_logprobs[token],
                                                  report.prompt_logprobs));
    }
  }
  return results;
}

}  // namespace quire
