#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "common/integer_math.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/sampling/cuda_step_ops.h"
#include "kernels/sampling_math.h"
#include "tests/kernels/support/cuda_test.h"
#include "tests/kernels/support/sequences.h"

namespace quire {
namespace {

constexpr int kMaxModelLen = 3000;
// So few that drafts are often accepted and n-grams often match.
constexpr int kVocab = 3;

struct Scenario {
  std::vector<TestSequence> sequences;
  std::vector<StepRow> speculation;
  std::vector<StepRow> step;  // Those rows, then padding and prefill.
  std::vector<int32_t> sampled;
};

Scenario MakeScenario(int num_decoding, int prompt_length) {
  uint64_t counter = 0;
  const auto below = [&](int limit) -> int32_t {
    return RandomBits(num_decoding, counter++) % limit;
  };
  Scenario scenario;
  const auto add = [&](int length, int computed, int max_length) {
    TestSequence sequence{.computed = computed, .max_length = max_length};
    for (int i = 0; i < length; ++i) sequence.tokens.push_back(below(kVocab));
    for (int i = 0; i < CeilDiv(kMaxModelLen, 16); ++i) {
      sequence.blocks.push_back(below(1 << 20));
    }
    scenario.sequences.push_back(sequence);
    return static_cast<int32_t>(scenario.sequences.size() - 1);
  };
  for (int i = 0; i < num_decoding; ++i) {
    const int length = i == 0 ? kMaxModelLen - 3 : 1 + below(60);
    const int tokens = i == 0 ? kMaxShortQuery : 1 + below(6);
    const int max_length = i == 0 ? kMaxModelLen : length + below(12);
    scenario.speculation.push_back(
        {add(length, length - 1, max_length), tokens, tokens});
  }
  scenario.step = scenario.speculation;
  scenario.step.push_back({kNone, 1, 1});
  scenario.step.push_back(
      {add(prompt_length, 2, kMaxModelLen), prompt_length - 2, 1});
  scenario.step.push_back(
      {add(prompt_length, 0, kMaxModelLen), prompt_length - 1, 0});
  for (int i = 0; i < 8 * num_decoding + 64; ++i) {
    scenario.sampled.push_back(below(50) == 0 ? kNone : below(kVocab));
  }
  return scenario;
}

using Trace = std::vector<std::vector<int32_t>>;

template <typename... T>
void Record(Trace& trace, const DeviceArray<T>&... arrays) {
  const auto record = [&](const auto& values) {
    auto& words = trace.emplace_back(values.size() * sizeof(values[0]) / 4);
    std::memcpy(words.data(), values.data(), 4 * words.size());
  };
  (record(arrays.Read()), ...);
}

// A step with n-gram drafts, and then one with a drafter's.
Trace Play(Device& device, StepOps& ops, const Scenario& scenario) {
  const TestSlots slots(device, scenario.sequences, kMaxModelLen);
  const TestBatch draft(device, scenario.speculation);
  const TestBatch step(device, scenario.step);
  const DeviceArray<int32_t> sampled(device, scenario.sampled);
  const DeviceArray<int32_t> offsets(device, std::vector{1, 1, -2});
  const DeviceArray<RowOutcome> outcomes(device, scenario.step.size());
  Trace trace;
  for (const bool by_ngrams : {true, false}) {
    if (by_ngrams) {
      ops.DraftNgrams(slots.table, {draft.rows.data(),
                                    draft.batch.shape.num_sequences, 2, 5});
    } else {
      ops.Prepare(slots.table, draft.batch, 99);
      ops.StoreDrafts(slots.table,
                      {draft.batch, sampled.data() + 1, offsets.data()});
    }
    ops.Prepare(slots.table, step.batch, kNone);
    ops.Commit(slots.table, step.batch, sampled.data(), outcomes.data());
    for (const TestBatch* batch : {&draft, &step}) {
      Record(trace, batch->spans, batch->tokens, batch->positions,
             batch->cache_indices, batch->samples, batch->sample_tokens);
    }
    Record(trace, outcomes, slots.sequences, slots.tokens);
  }
  return trace;
}

class CudaStepOpsTest : public CudaPathTest {};
QUIRE_TEST_CUDA_PATHS(CudaStepOpsTest);

TEST_P(CudaStepOpsTest, MatchTheCpu) {
  const auto cpu = CreateCpuBackend(1);
  const auto ops = cuda::CreateStepOps(gpu());
  for (const Scenario& scenario :
       {MakeScenario(1, 9), MakeScenario(37, 200), MakeScenario(300, 2900)}) {
    const Trace expected = Play(cpu->device(), cpu->steps(), scenario);
    const Trace actual = Play(gpu(), *ops, scenario);
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_EQ(actual[i], expected[i]) << "array " << i;
    }
  }
}

}  // namespace
}  // namespace quire
