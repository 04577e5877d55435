// Chooses how many drafts to verify, from measured acceptance and step cost.

#ifndef QUIRE_COORDINATOR_SCHEDULER_DRAFT_POLICY_H_
#define QUIRE_COORDINATOR_SCHEDULER_DRAFT_POLICY_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "common/step.h"
#include "coordinator/scheduler/sequence.h"

namespace quire {

// Picks, among 0, 1, 3, 7, 15 and `max_drafts`, the length that promises the
// most tokens a second at the present number of decoding rows. A small share
// of the time goes to trying the others, which keeps the estimates fresh.
// Pure: time comes in only as the measured cost of a step.
class DraftPolicy {
 public:
  // Unless it is `adaptive`, the choice is always as many as there is room for.
  DraftPolicy(int32_t max_drafts, bool adaptive);

  // The length for the next plan. Asking changes nothing.
  int32_t Choose(const DraftRoom& room) const;

  // Call these for every step, in order: when it is sent, and when it ends.
  void OnPlanned();
  void Observe(const StepSummary& step, double seconds);

 private:
  // The cost of a step at about one number of decoding rows.
  struct Load {
    std::vector<double> seconds;  // For each of `lengths_`; 0 if never timed.
    std::vector<bool> has_run;
    size_t last = 0;      // Index of the length last timed,
    int32_t repeats = 0;  // and how often in a row.
  };

  size_t NumAllowed(int32_t max_length) const;
  size_t FirstUntimed(int32_t load_class) const;
  size_t Best(int32_t load_class, size_t num_allowed) const;
  double RelativeCost(int32_t load_class, size_t index) const;
  double ExpectedTokens(int32_t length) const;
  void ObserveAcceptance(const StepSummary& step);
  static void ObserveCost(Load& load, size_t index, double seconds);
  void PostponeTrial(int32_t load_class, size_t index, double seconds);

  bool adaptive_;
  std::vector<int32_t> lengths_;
  std::map<int32_t, Load> loads_;
  // For each position, fading counts of the rows that accepted every earlier
  // draft, and of those that accepted this one too.
  std::array<double, kMaxDraftTokens> reached_{};
  std::array<double, kMaxDraftTokens> accepted_{};
  int32_t steps_until_trial_;
  size_t num_trials_ = 0;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_SCHEDULER_DRAFT_POLICY_H_
