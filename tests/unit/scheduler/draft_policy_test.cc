#include "coordinator/scheduler/draft_policy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <random>

namespace quire {
namespace {

constexpr int32_t kMaxDrafts = 15;

// A step costs the longer of reading the weights and computing its tokens.
struct Machine {
  double weights_ms;
  double token_ms;
  double drafter_share;  // What drafting adds to the cost of the weights.
  double noise;
};
constexpr Machine kGpu = {5, 0.025, 0.2, 0.02};
constexpr Machine kCpu = {14, 3, 0.3, 0.15};

// Runs a policy with two steps in flight.
class Bench {
 public:
  Bench(const Machine& machine, int32_t max_drafts, bool adaptive)
      : machine_(machine),
        max_drafts_(max_drafts),
        policy_(max_drafts, adaptive) {}

  // Returns tokens a millisecond.
  double Run(int32_t rows, double acceptance, int num_steps) {
    double tokens = 0;
    double ms = 0;
    for (int i = 0; i < num_steps; ++i) {
      while (in_flight_.size() < kMaxStepsInFlight) {
        const int32_t room = std::min(max_drafts_, (512 / rows) - 1);
        in_flight_.push_back({rows, policy_.Choose({rows, room})});
        policy_.OnPlanned();
      }
      StepSummary step = in_flight_.front();
      in_flight_.pop_front();
      tokens += Verify(step, acceptance);
      const double cost = Cost(step);
      ms += cost;
      policy_.Observe(step, cost / 1000);
    }
    return tokens / ms;
  }

  // The next step of each length takes this much longer, once.
  void Hiccup(double ms) { hiccup_ms_.fill(ms); }

 private:
  double Draw() { return std::uniform_real_distribution<>()(random_); }

  int Verify(StepSummary& step, double acceptance) {
    int tokens = 0;
    for (int32_t row = 0; row < step.num_decoding; ++row) {
      int32_t accepted = 0;
      while (accepted < step.draft_length && Draw() < acceptance) ++accepted;
      ++step.rows_by_accepted[accepted];
      tokens += 1 + accepted;
    }
    return tokens;
  }

  double Cost(const StepSummary& step) {
    double ms =
        std::max(machine_.weights_ms, machine_.token_ms * step.num_tokens());
    if (step.draft_length > 0) {
      ms += machine_.drafter_share *
            std::max(machine_.weights_ms,
                     machine_.token_ms * step.num_decoding * (kMaxDrafts + 1));
    }
    ms += std::exchange(hiccup_ms_[step.draft_length], 0);
    return ms * (1 + (machine_.noise * Draw()));
  }

  Machine machine_;
  int32_t max_drafts_;
  DraftPolicy policy_;
  std::mt19937 random_{1};
  std::deque<StepSummary> in_flight_;
  std::array<double, kMaxDrafts + 1> hiccup_ms_{};
};

double BestFixedRate(const Machine& machine, int32_t rows, double acceptance) {
  double best = 0;
  for (int32_t length = 0; length <= kMaxDrafts; ++length) {
    best = std::max(best, Bench(machine, length, /*adaptive=*/false)
                              .Run(rows, acceptance, 4000 / rows));
  }
  return best;
}

TEST(DraftPolicyTest, AFixedCountIsAsManyAsFit) {
  DraftPolicy policy(kMaxDrafts, /*adaptive=*/false);
  for (int i = 0; i < 100; ++i) {
    ASSERT_EQ(policy.Choose({1, 15}), 15);
    ASSERT_EQ(policy.Choose({40, 11}), 11);
    policy.OnPlanned();
    policy.Observe({.num_decoding = 1, .draft_length = 15}, 1);
  }
}

TEST(DraftPolicyTest, NeverExceedsTheRoom) {
  DraftPolicy policy(kMaxDrafts, /*adaptive=*/true);
  for (int32_t i = 0; i < 2000; ++i) {
    const int32_t room = i % (kMaxDrafts + 1);
    StepSummary step{1, policy.Choose({1, room})};
    ASSERT_LE(step.draft_length, room);
    step.rows_by_accepted[step.draft_length] = 1;
    policy.OnPlanned();
    policy.Observe(step, 1);
  }
}

TEST(DraftPolicyTest, AUselessDrafterCostsUnderFivePercent) {
  for (const Machine& machine : {kGpu, kCpu}) {
    for (const int32_t rows : {1, 8, 64, 256}) {
      const double plain = Bench(machine, 0, false).Run(rows, 0, 750);
      EXPECT_GT(Bench(machine, kMaxDrafts, true).Run(rows, 0, 750),
                0.95 * plain)
          << rows << " rows, " << machine.weights_ms << " ms";
    }
  }
}

TEST(DraftPolicyTest, KeepsNineTenthsOfTheBestFixedCount) {
  for (const Machine& machine : {kGpu, kCpu}) {
    for (const int32_t rows : {1, 8, 64}) {
      for (const double acceptance : {0.4, 0.7, 0.9}) {
        EXPECT_GT(Bench(machine, kMaxDrafts, true).Run(rows, acceptance, 2000),
                  0.9 * BestFixedRate(machine, rows, acceptance))
            << rows << " rows, " << machine.weights_ms << " ms, " << acceptance;
      }
    }
  }
}

TEST(DraftPolicyTest, ComesBackAfterABurst) {
  for (const Machine& machine : {kGpu, kCpu}) {
    Bench bench(machine, kMaxDrafts, true);
    bench.Run(256, 0.85, 2000);
    EXPECT_GT(bench.Run(1, 0.85, 400), 0.9 * BestFixedRate(machine, 1, 0.85));
  }
}

TEST(DraftPolicyTest, NoticesThatTheTextHasBecomePredictable) {
  Bench bench(kGpu, kMaxDrafts, true);
  bench.Run(1, 0, 2000);
  bench.Run(1, 0.85, 200);
  EXPECT_GT(bench.Run(1, 0.85, 1000), 0.9 * BestFixedRate(kGpu, 1, 0.85));
}

TEST(DraftPolicyTest, ASlowFirstRunDoesNotCondemnALength) {
  Bench bench(kGpu, kMaxDrafts, true);
  bench.Hiccup(500);
  bench.Run(1, 0.9, 50);
  EXPECT_GT(bench.Run(1, 0.9, 1000), 0.9 * BestFixedRate(kGpu, 1, 0.9));
}

}  // namespace
}  // namespace quire
