#include "bench/matmul/tuner.h"

#include <algorithm>
#include <cstdio>
#include <string>
#include <utility>

#include "common/integer_math.h"
#include "common/status.h"
#include "kernels/cuda/layers/cuda_layer_ops.h"

namespace quire::cuda {
namespace {

constexpr int kShown = 8;

struct Setting {
  const char* name;
  std::vector<int> values;
  MatmulPlan (*apply)(const MatmulShape&, MatmulPlan, int);
};

// The least of the usual budgets that holds the plan.
int Budget(const MatmulPlan& plan) {
  return (plan.shared_bytes() <= 110 << 10 ? 110 : 226) << 10;
}

const Setting kSettings[] = {
    {"panels",
     {1, 2, 4},
     [](const MatmulShape& shape, MatmulPlan plan, int value) {
       const int budget = Budget(plan);
       plan.panels = value;
       return WithRing(shape, plan, budget);
     }},
    {"shared KB",
     {72, 110, 160, 226},
     [](const MatmulShape& shape, MatmulPlan plan, int value) {
       return WithRing(shape, plan, value << 10);
     }},
    {"early",
     {0, 1},
     [](const MatmulShape&, MatmulPlan plan, int value) {
       plan.early_successor = value != 0;
       return plan;
     }},
    {"prefetch KB",
     {0, 48, 96, 160},
     [](const MatmulShape&, MatmulPlan plan, int value) {
       plan.prefetch_stages =
           CeilDiv(value << 10, plan.panels * plan.tile_rows * kPanelRowBytes);
       return plan;
     }},
};

std::string Describe(const std::optional<MatmulPlan>& plan) {
  if (!plan) return "cuBLAS";
  return Concat(plan->tile_rows, "x", plan->tile_tokens, "/", plan->splits,
                plan->multicast ? "m" : "", plan->fuse_heads ? "f" : "", ":",
                plan->stages, "x", plan->panels, "+", plan->prefetch_stages,
                plan->early_successor ? "e" : "");
}

// Whether the plan gives most SMs work in every round, and little of it twice.
bool IsPromising(const MatmulShape& shape, const MatmulPlan& plan, int sms) {
  const int token_tiles = CeilDiv(shape.tokens, plan.tile_tokens);
  const int tiles =
      CeilDiv(shape.rows, plan.tile_rows) * token_tiles * plan.splits;
  const int rounds = CeilDiv(tiles, sms);
  const bool whole_groups = plan.tile_rows % kWarpgroupRows == 0;
  if (shape.tokens > StepChain::kMaxHeadTokens) {
    return whole_groups && plan.tile_rows >= 128 && plan.tile_tokens >= 128 &&
           (plan.splits == 1 || rounds == 1) && tiles >= 0.7 * rounds * sms &&
           (shape.tokens < 2048 || plan.tile_tokens >= 192);
  }
  if (plan.multicast && plan.tile_tokens < 64) return false;
  if (token_tiles > (shape.tokens >= 64 ? 4 : 1) ||
      (token_tiles > 1 && shape.tokens % plan.tile_tokens != 0) ||
      plan.tile_tokens >= shape.tokens + std::min(32, shape.tokens + 8)) {
    return false;
  }
  if (plan.fuse_heads) return tiles <= 2 * sms && tiles >= sms / 3;
  if (rounds > 1) {
    return whole_groups && plan.splits == 1 && tiles >= 0.9 * rounds * sms;
  }
  return tiles >= 0.7 * sms;
}

}  // namespace

Tuner::Tuner(CudaDevice& device, const StepChain& chain)
    : device_(device),
      chain_(chain),
      ops_(OrDie(CreateLayerOps(
          device, [this](const MatmulShape& shape, const DeviceTraits&) {
            int i = 0;
            while (chain_.Shape(static_cast<Projection>(i), tokens_) != shape) {
              ++i;
            }
            return choices_[i];
          }))) {}

double Tuner::Microseconds(Projection projection) {
  if (projection == kHead || tokens_ > StepChain::kMaxHeadTokens) {
    const int count = projection == kHead ? 1 : tokens_ >= 4096 ? 2 : 4;
    return 1e6 / count * TimeGraph(device_, 3, [&] {
             for (int layer = 0; layer < count; ++layer) {
               chain_.QueueOp(*ops_, projection, layer, tokens_);
             }
           });
  }
  const int layers = chain_.model().hidden >= 4096 ? 4 : 8;
  return 1e6 / layers * TimeGraph(device_, 2, [&] {
           chain_.QueueLayers(*ops_, layers, tokens_);
         });
}

std::vector<Tuner::Choice> Tuner::Tilings(Projection projection) const {
  const MatmulShape shape = chain_.Shape(projection, tokens_);
  const Choice& current = choices_[projection];
  const int budget = current ? Budget(*current) : 226 << 10;
  std::vector<Choice> choices = {current};
  if (current) choices.emplace_back();
  for (const int tile_tokens : kTokenTiles) {
    for (const int tile_rows : {16, 32, 48, 64, 96, 128, 192}) {
      for (const int splits : {1, 2, 3, 4, 6, 8}) {
        for (const int kind : {0, 1, 2}) {
          MatmulPlan plan = current.value_or(MatmulPlan{});
          plan.tile_tokens = tile_tokens;
          plan.tile_rows = tile_rows;
          plan.splits = splits;
          plan.multicast = kind == 1;
          plan.fuse_heads = kind == 2;
          while (plan.panels > 1 &&
                 4 * plan.panels * plan.panel_bytes() > budget) {
            plan.panels /= 2;
          }
          plan = WithRing(shape, plan, budget);
          if (IsValidPlan(shape, plan, device_.traits()) &&
              (splits == 1 || projection != kGateUp) &&
              IsPromising(shape, plan, device_.traits().num_sms)) {
            choices.emplace_back(plan);
          }
        }
      }
    }
  }
  return choices;
}

void Tuner::KeepBest(Projection projection,
                     const std::vector<Choice>& choices) {
  std::vector<std::pair<double, int>> times;
  for (const Choice& choice : choices) {
    choices_[projection] = choice;
    times.emplace_back(Microseconds(projection), times.size());
  }
  std::ranges::sort(times);
  choices_[projection] = choices[times[0].second];
  std::printf("  %-8s", kProjectionNames[projection]);
  for (int place = 0; const auto& [time, index] : times) {
    if (place++ < kShown || !choices[index]) {
      std::printf(" %s %.1f |", Describe(choices[index]).c_str(), time);
    }
  }
  std::printf("\n");
}

void Tuner::TuneSettings(Projection projection) {
  const MatmulShape shape = chain_.Shape(projection, tokens_);
  if (!choices_[projection]) return;
  std::vector<Choice> choices = {choices_[projection]};
  for (const Setting& setting : kSettings) {
    for (const int value : setting.values) {
      const MatmulPlan plan = setting.apply(shape, *choices[0], value);
      if (IsValidPlan(shape, plan, device_.traits()) &&
          std::ranges::count(choices, plan) == 0) {
        choices.emplace_back(plan);
      }
    }
  }
  KeepBest(projection, choices);
}

void Tuner::TuneSettingsTogether() {
  for (const Setting& setting : kSettings) {
    const auto before = choices_;
    auto best = before;
    double least = Microseconds(kQkv);
    std::printf("  all %s: as is %.1f", setting.name, least);
    for (const int value : setting.values) {
      choices_ = before;
      for (const Projection projection : {kQkv, kOutput, kGateUp, kDown}) {
        if (!before[projection]) continue;
        const MatmulShape shape = chain_.Shape(projection, tokens_);
        const MatmulPlan plan =
            setting.apply(shape, *before[projection], value);
        if (IsValidPlan(shape, plan, device_.traits())) {
          choices_[projection] = plan;
        }
      }
      const double time = Microseconds(kQkv);
      std::printf(" | %d %.1f", value, time);
      if (time < least) {
        least = time;
        best = choices_;
      }
    }
    choices_ = best;
    std::printf("\n");
  }
}

void Tuner::Tune(int tokens) {
  tokens_ = tokens;
  const bool small = tokens <= StepChain::kMaxHeadTokens;
  std::printf("%s, %d rows, in us\n", chain_.model().name, tokens);
  std::vector<Projection> projections = {kQkv, kOutput, kGateUp, kDown};
  if (small) projections.push_back(kHead);
  for (const Projection projection : projections) {
    choices_[projection] =
        PlanMatmul(chain_.Shape(projection, tokens), device_.traits());
  }
  if (small) TuneSettingsTogether();
  for (const Projection projection : projections) {
    KeepBest(projection, Tilings(projection));
  }
  if (!small) return;
  TuneSettingsTogether();
  for (const Projection projection : projections) TuneSettings(projection);
  std::printf("  step with these: %.3f ms\n", 1e3 * TimeGraph(device_, 3, [&] {
                                                chain_.QueueStep(*ops_, tokens);
                                              }));
}

}  // namespace quire::cuda
