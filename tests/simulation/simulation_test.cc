// Drives the real scheduler and cache with random arrivals, cancellations,
// drafts and failures, against a stand-in model. A run depends on its seed
// alone: QUIRE_SIMULATION_SEED=N repeats one.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <iterator>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "coordinator/scheduler/scheduler.h"
#include "tests/simulation/stand_in/stand_in.h"

namespace quire {
namespace {

constexpr int kRuns = 3000;
constexpr int32_t kVocabSize = 24;
constexpr int kActionsPerRun = 200;
constexpr int kStepsToDrain = 100'000;

// How often the runs reached the cases that they are for.
struct Coverage {
  int64_t finished = 0;
  int64_t cancelled = 0;
  int64_t preemptions = 0;
  int64_t cache_hits = 0;
  int64_t multi_token_results = 0;
  int64_t isolated = 0;
};

// What serial execution gives, and how much of it has been seen.
struct Expectation {
  SerialRun run;
  SequenceEnd end = SequenceEnd::kLength;
  bool logprobs = false;
  size_t seen = 0;
};

std::vector<float> Values(const std::vector<PositionLogprobs>& positions) {
  std::vector<float> values(positions.size());
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = positions[i].chosen.logprob;
  }
  return values;
}

template <typename T>
std::vector<T> Slice(const std::vector<T>& all, size_t first, size_t count) {
  return {all.begin() + first, all.begin() + first + count};
}

class Simulation {
 public:
  Simulation(uint32_t seed, Coverage& coverage)
      : random_(seed), coverage_(coverage) {
    options_ = {.max_model_len = Uniform(8, 80),
                .max_num_seqs = Uniform(1, 8),
                .max_num_batched_tokens = Uniform(1, 48),
                .block_size = 1 << Uniform(0, 4),
                .max_drafts = OneIn(2) ? Uniform(1, 7) : 0,
                .enable_prefix_caching = !OneIn(5),
                .policy = OneIn(3) ? SchedulingPolicy::kPriority
                                   : SchedulingPolicy::kFcfs,
                .long_prefill_token_threshold = OneIn(4) ? Uniform(1, 9) : 0,
                .attention_parity_length = OneIn(2) ? Uniform(4, 64) : 0};
    int32_t reach = options_.max_model_len;
    if (OneIn(4)) {
      options_.worker_max_model_len = 2 * options_.max_model_len;
      reach += options_.max_drafts;
    }
    const int32_t fewest = ((reach - 1) / options_.block_size) + 1;
    num_blocks_ = OneIn(3) ? fewest : Uniform(fewest, 3 * fewest);
    failure_odds_ = OneIn(3) ? Uniform(1, 8) : 0;
    StartEpoch();
  }

  void Run() {
    for (int i = 0; i < kActionsPerRun && !Failed(); ++i) {
      Act();
      CheckAccounts();
    }
    for (int i = 0; i < kStepsToDrain && !Failed(); ++i) {
      Plan();
      if (scheduler_->steps_in_flight() == 0) break;
      Execute();
      Apply();
    }
    if (Failed()) return;
    ASSERT_EQ(live_.size(), 0U) << "sequences are stuck";
    CheckAccounts();
    coverage_.preemptions += scheduler_->num_preemptions();
  }

 private:
  static bool Failed() { return testing::Test::HasFailure(); }

  int32_t Uniform(int32_t low, int32_t high) {
    return low + static_cast<int32_t>(random_() % (high - low + 1));
  }
  bool OneIn(int32_t odds) { return Uniform(1, odds) == 1; }

  void Act() {
    const int32_t roll = Uniform(0, 99);
    if (roll < 10) {
      Arrive();
    } else if (roll < 12) {
      Cancel();
    } else if (roll < 13) {
      scheduler_->ResetPrefixCache();
    } else if (roll < 13 + failure_odds_) {
      FailGroup();
    } else if (roll < 48) {
      Plan();
    } else if (roll < 74) {
      Execute();
    } else {
      Apply();
    }
  }

  void StartEpoch() {
    scheduler_.emplace(options_, num_blocks_);
    device_.emplace(options_, num_blocks_, kVocabSize, Uniform(0, 4) / 4.0,
                    random_());
    plans_.clear();
    results_.clear();
  }

  // Often the start of an earlier conversation, output included.
  std::vector<int32_t> NewPrompt() {
    std::vector<int32_t> prompt;
    if (!history_.empty() && !OneIn(3)) {
      prompt = history_[random_() % history_.size()];
    }
    const int32_t length = Uniform(1, options_.max_model_len - 1);
    prompt.resize(std::min<size_t>(prompt.size(), length));
    while (std::ssize(prompt) < length) {
      prompt.push_back(Uniform(0, kVocabSize - 1));
    }
    return prompt;
  }

  void Arrive() {
    const int32_t adapter = OneIn(4) ? 1 : 0;
    Sequence sequence{.id = ++last_id_,
                      .priority = Uniform(-1, 1),
                      .tokens = NewPrompt(),
                      .sampling = {.top_k = adapter,
                                   .seed = random_() % 3,
                                   .logprobs = OneIn(3) ? 0 : -1,
                                   .prompt_logprobs = OneIn(5) ? 0 : -1},
                      .keys = KeyChain(std::to_string(adapter), "")};
    sequence.prompt_length = sequence.length();
    sequence.max_length =
        Uniform(sequence.length() + 1, options_.max_model_len);
    if (OneIn(2)) sequence.end_tokens = {0};

    Expectation& expected = live_[sequence.id];
    expected.run =
        RunSerially(sequence.tokens, sequence.sampling,
                    sequence.max_length - sequence.length(), kVocabSize);
    expected.logprobs = sequence.sampling.logprobs >= 0;
    if (sequence.sampling.prompt_logprobs < 0) {
      expected.run.prompt_logprobs.clear();
    }
    std::vector<int32_t>& output = expected.run.tokens;
    if (const auto end = std::ranges::find(output, 0);
        end != output.end() && !sequence.end_tokens.empty()) {
      output.erase(end + 1, output.end());
      expected.end = SequenceEnd::kEndToken;
    }
    std::vector<int32_t>& whole = history_.emplace_back(sequence.tokens);
    whole.insert(whole.end(), output.begin(), output.end());
    scheduler_->Add(std::move(sequence));
  }

  void Cancel() {
    const SequenceId id = Uniform(0, static_cast<int32_t>(last_id_));
    const bool live = live_.erase(id) > 0;
    EXPECT_EQ(scheduler_->Cancel(id), live);
    coverage_.cancelled += live ? 1 : 0;
  }

  void FailGroup() {
    std::vector<Sequence> sequences = std::move(*scheduler_).Evacuate();
    StartEpoch();
    for (Sequence& sequence : sequences) {
      coverage_.isolated += sequence.deaths >= kDeathsToIsolate ? 1 : 0;
      scheduler_->Add(std::move(sequence));
    }
  }

  void Plan() {
    const bool must_plan = scheduler_->steps_in_flight() == 0 && !live_.empty();
    std::optional<PlannedStep> step =
        scheduler_->Plan(Uniform(0, options_.max_drafts));
    ASSERT_TRUE(step || !must_plan) << "the device is left idle";
    if (!step) return;
    coverage_.cache_hits += step->cache_hits;
    plans_.push_back(std::move(step->plan));
  }

  void Execute() {
    if (plans_.empty()) return;
    results_.push_back(device_->Run(plans_.front()));
    plans_.pop_front();
  }

  void Apply() {
    if (results_.empty()) return;
    const auto step = scheduler_->Apply(std::move(results_.front()));
    results_.pop_front();
    ASSERT_TRUE(step.ok()) << step.status();
    for (const SequenceUpdate& update : step->updates) Check(update);
  }

  void Check(const SequenceUpdate& update) {
    ASSERT_TRUE(live_.contains(update.id)) << "output after the end";
    Expectation& expected = live_[update.id];
    const SerialRun& run = expected.run;
    const size_t count = update.tokens.size();
    ASSERT_GT(count, 0U);
    ASSERT_LE(expected.seen + count, run.tokens.size());
    EXPECT_EQ(update.tokens, Slice(run.tokens, expected.seen, count));
    EXPECT_EQ(Values(update.logprobs), Slice(run.logprobs, expected.seen,
                                             expected.logprobs ? count : 0));
    EXPECT_EQ(Values(update.prompt_logprobs),
              expected.seen == 0 ? run.prompt_logprobs : std::vector<float>{});
    expected.seen += count;
    const bool done = expected.seen == run.tokens.size();
    EXPECT_EQ(update.end, done ? expected.end : SequenceEnd::kNone);
    coverage_.multi_token_results += count > 1 ? 1 : 0;
    coverage_.finished += done ? 1 : 0;
    if (done) live_.erase(update.id);
  }

  void CheckAccounts() const {
    const Scheduler& scheduler = *scheduler_;
    ASSERT_EQ(scheduler.num_running() + scheduler.num_waiting(),
              std::ssize(live_));
    ASSERT_LE(scheduler.steps_in_flight(), kMaxStepsInFlight);
    ASSERT_GE(scheduler.pool().num_available(), 0);
    ASSERT_EQ(scheduler.pool().num_held() > 0, scheduler.num_running() > 0);
  }

  std::mt19937 random_;
  Coverage& coverage_;
  SchedulerOptions options_;
  int32_t num_blocks_ = 0;
  int32_t failure_odds_ = 0;  // In a hundred actions.
  std::optional<Scheduler> scheduler_;
  std::optional<StandIn> device_;
  std::deque<StepPlan> plans_;      // Sent, and not yet run.
  std::deque<StepResult> results_;  // Run, and not yet applied.
  std::map<SequenceId, Expectation> live_;
  std::vector<std::vector<int32_t>> history_;
  SequenceId last_id_ = 0;
};

TEST(SimulationTest, OutputsEqualSerialExecutionAndNothingLeaks) {
  Coverage coverage;
  if (const char* seed = std::getenv("QUIRE_SIMULATION_SEED")) {
    Simulation(std::stoul(seed), coverage).Run();
    return;
  }
  for (uint32_t seed = 1; seed <= kRuns && !HasFailure(); ++seed) {
    SCOPED_TRACE("QUIRE_SIMULATION_SEED=" + std::to_string(seed));
    Simulation(seed, coverage).Run();
  }
  for (const int64_t count :
       {coverage.finished, coverage.cancelled, coverage.preemptions,
        coverage.cache_hits, coverage.multi_token_results, coverage.isolated}) {
    EXPECT_GT(count, kRuns / 3);
  }
}

}  // namespace
}  // namespace quire
