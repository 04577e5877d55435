#include "coordinator/scheduler/draft_policy.h"

#include <algorithm>
#include <cmath>

namespace quire {
namespace {

// A longer draft must promise this much more than a shorter one.
constexpr double kMargin = 1.02;

// The share of time that may be lost to lengths other than the best.
constexpr double kTrialBudget = 0.015;
constexpr int32_t kMinStepsBetweenTrials = 24;
constexpr int32_t kMaxStepsBetweenTrials = 1000;

// What is left of the acceptance counts after each step.
constexpr double kRetention = 0.99;
// A position with few counts is taken to be like the one before it.
constexpr double kPriorWeight = 0.25;
constexpr double kPriorAcceptance = 0.5;

// After this many steps of one length, a change in its cost is put down to
// the contexts, which weigh on every length alike.
constexpr int32_t kStepsToSettle = 4;
constexpr double kCostSmoothing = 0.25;
constexpr double kOutlierFactor = 1.5;

// Two classes to each doubling of the rows.
int32_t LoadClass(int32_t num_decoding) {
  return static_cast<int32_t>(std::ceil(2 * std::log2(num_decoding)));
}

}  // namespace

DraftPolicy::DraftPolicy(int32_t max_drafts, bool adaptive)
    : adaptive_(adaptive && max_drafts > 0),
      steps_until_trial_(kMinStepsBetweenTrials) {
  for (int32_t width = 1; width <= max_drafts; width *= 2) {
    lengths_.push_back(width - 1);
  }
  lengths_.push_back(max_drafts);
}

int32_t DraftPolicy::Choose(const DraftRoom& room) const {
  if (!adaptive_) return room.max_draft_length;
  const size_t num_allowed = NumAllowed(room.max_draft_length);
  if (num_allowed == 1) return 0;
  const int32_t load_class = LoadClass(room.num_decoding);
  size_t index = Best(load_class, num_allowed);
  if (steps_until_trial_ <= 0) {
    index = (index + 1 + (num_trials_ % (num_allowed - 1))) % num_allowed;
  }
  // A long draft can cost many plain steps, so lengths are timed from the
  // shortest up.
  return lengths_[std::min(index, FirstUntimed(load_class))];
}

void DraftPolicy::OnPlanned() {
  if (steps_until_trial_-- > 0) return;
  steps_until_trial_ = kMinStepsBetweenTrials;
  ++num_trials_;
}

void DraftPolicy::Observe(const StepSummary& step, double seconds) {
  if (!adaptive_ || step.num_decoding == 0) return;
  ObserveAcceptance(step);
  const size_t index = NumAllowed(step.draft_length) - 1;
  if (step.prefill_tokens > 0 || lengths_[index] != step.draft_length ||
      !std::isfinite(seconds) || seconds <= 0) {
    return;
  }
  const int32_t load_class = LoadClass(step.num_decoding);
  Load& load = loads_[load_class];
  load.seconds.resize(lengths_.size());
  load.has_run.resize(lengths_.size());
  // The first run of a shape captures its graph and loads its kernels.
  if (!load.has_run[index]) {
    load.has_run[index] = true;
    return;
  }
  ObserveCost(load, index, seconds);
  PostponeTrial(load_class, index,
                std::min(seconds, kOutlierFactor * load.seconds[index]));
}

size_t DraftPolicy::NumAllowed(int32_t max_length) const {
  return std::ranges::upper_bound(lengths_, max_length) - lengths_.begin();
}

size_t DraftPolicy::FirstUntimed(int32_t load_class) const {
  const auto load = loads_.find(load_class);
  if (load == loads_.end()) return 0;
  const std::vector<double>& seconds = load->second.seconds;
  return std::ranges::find(seconds, 0.0) - seconds.begin();
}

// Costs are judged against a plain step, so a new load starts with one.
size_t DraftPolicy::Best(int32_t load_class, size_t num_allowed) const {
  if (FirstUntimed(load_class) == 0) return 0;
  size_t best = 0;
  double best_rate = 1;
  for (size_t i = 1; i < num_allowed; ++i) {
    const double rate =
        ExpectedTokens(lengths_[i]) / RelativeCost(load_class, i);
    if (rate > best_rate * kMargin) {
      best = i;
      best_rate = rate;
    }
  }
  return best;
}

// In plain steps. A length that was never timed gets the least that it could
// cost, that of the next shorter one, so it is tried if it could win.
double DraftPolicy::RelativeCost(int32_t load_class, size_t index) const {
  const std::vector<double>& seconds = loads_.at(load_class).seconds;
  while (seconds[index] == 0) --index;
  return std::max(1.0, seconds[index] / seconds[0]);
}

double DraftPolicy::ExpectedTokens(int32_t length) const {
  double tokens = 1;
  double survival = 1;
  double acceptance = kPriorAcceptance;
  for (int32_t i = 0; i < length; ++i) {
    acceptance = (accepted_[i] + (kPriorWeight * acceptance)) /
                 (reached_[i] + kPriorWeight);
    survival *= acceptance;
    tokens += survival;
  }
  return tokens;
}

void DraftPolicy::ObserveAcceptance(const StepSummary& step) {
  for (int32_t i = 0; i < lengths_.back(); ++i) {
    reached_[i] *= kRetention;
    accepted_[i] *= kRetention;
  }
  int32_t rows = step.rows_by_accepted[step.draft_length];
  for (int32_t i = step.draft_length - 1; i >= 0; --i) {
    accepted_[i] += rows;
    rows += step.rows_by_accepted[i];
    reached_[i] += rows;
  }
}

// A step can be slow by accident, as when a graph is captured, but not fast.
void DraftPolicy::ObserveCost(Load& load, size_t index, double seconds) {
  load.repeats =
      index == load.last ? std::min(load.repeats + 1, kStepsToSettle) : 0;
  load.last = index;
  double& cost = load.seconds[index];
  const bool settled = load.repeats == kStepsToSettle;
  if (cost == 0 || (!settled && seconds * kOutlierFactor < cost)) {
    cost = seconds;
    return;
  }
  const double change =
      1 + (kCostSmoothing * (std::min(seconds / cost, kOutlierFactor) - 1));
  if (settled) {
    for (double& any_cost : load.seconds) any_cost *= change;
  } else {
    cost *= change;
  }
}

// Waits until what this step lost is within the budget.
void DraftPolicy::PostponeTrial(int32_t load_class, size_t index,
                                double seconds) {
  const size_t best = Best(load_class, lengths_.size());
  const double best_seconds = loads_.at(load_class).seconds[best];
  if (best == index || best_seconds == 0) return;
  const double steps_lost =
      (seconds / best_seconds) -
      (ExpectedTokens(lengths_[index]) / ExpectedTokens(lengths_[best]));
  const double wait =
      steps_until_trial_ + (std::max(steps_lost, 0.0) / kTrialBudget);
  steps_until_trial_ =
      static_cast<int32_t>(std::min<double>(wait, kMaxStepsBetweenTrials));
}

}  // namespace quire
