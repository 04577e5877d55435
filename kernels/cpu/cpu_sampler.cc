// Every filter is a floor under a row's adjusted logits. The ranks agree on the
// maximum, raise the floors, and then agree on the best noisy candidate.

#include "kernels/cpu/cpu_sampler.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/cpu/gather.h"
#include "kernels/cpu/logprobs.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/vector_math.h"
#include "kernels/sampling_math.h"

namespace quire::cpu {
namespace {

// A score of NaN spoils the row.
struct Candidate {
  float score = -INFINITY;
  int32_t token = kNone;
};

// A row that draws at random.
struct Draw {
  int row = 0;
  const float* logits = nullptr;  // Adjusted; this rank's.
  const SamplingState* state = nullptr;
  uint64_t key = 0;
  Candidate greatest;  // Over all ranks.
  float floor = -FLT_MAX;

  float Scaled(float logit) const {
    return (logit - greatest.score) / state->temperature;
  }
};

enum class Filter : uint8_t { kTopK, kTopP };

// Radix selection finds a floor's 32 bits in three digits.
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
// Top-p adds probabilities as integers, which makes their order irrelevant.
constexpr float kUnitMass = 0x1p40F;
constexpr float kLeastScaledWithMass = -28;

// Integers that sort as the floats do. Adding zero turns -0 into +0.
uint32_t SortKey(float value) {
  const auto bits = std::bit_cast<uint32_t>(value + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

float FromSortKey(uint32_t key) {
  return std::bit_cast<float>(key >> 31 != 0 ? key & 0x7FFFFFFFU : ~key);
}

// Calls `visit` with the index of each logit that reaches `floor`.
template <typename Visit>
void ForEachKept(const float* logits, int count, float floor,
                 const Visit& visit) {
  for (int i = 0; (i = FindAtLeast(logits, i, count, floor)) < count;) {
    for (const int end = std::min(i + 16, count); i < end; ++i) {
      if (logits[i] >= floor) visit(i);
    }
  }
}

// The search for the greatest floor that leaves `wanted` tokens or mass.
struct Selection {
  Draw* draw = nullptr;
  Filter filter = Filter::kTopK;
  uint64_t prefix = 0;  // The digits found so far.
  int64_t wanted = 0;   // Less what lies above every key with that prefix.

  void Count(int count, int shift, int64_t* bins) const {
    float floor = draw->floor;
    if (filter == Filter::kTopP) {
      floor =
          std::max(floor, draw->greatest.score +
                              kLeastScaledWithMass * draw->state->temperature);
    }
    if (prefix != 0)
      floor = std::max(floor, FromSortKey(prefix << (shift + kDigitBits)));
    ForEachKept(draw->logits, count, floor, [&](int i) {
      const float logit = draw->logits[i];
      const uint64_t digits = SortKey(logit) >> shift;
      if (digits >> kDigitBits != prefix) return;
      bins[digits % kBins] +=
          filter == Filter::kTopK
              ? 1
              : static_cast<int64_t>(std::exp(draw->Scaled(logit)) * kUnitMass);
    });
  }

  void SetTarget(const int64_t* bins) {
    const int64_t total = std::accumulate(bins, bins + kBins, int64_t{0});
    const int64_t target = filter == Filter::kTopK
                               ? draw->state->top_k
                               : static_cast<int64_t>(std::ceil(
                                     double{draw->state->top_p} * total));
    wanted = std::max<int64_t>(std::min(target, total), 1);
  }

  void PickDigit(const int64_t* bins) {
    int digit = kBins - 1;
    for (; digit > 0 && bins[digit] < wanted; --digit) wanted -= bins[digit];
    prefix = prefix << kDigitBits | digit;
  }
};

Candidate Argmax(const float* logits, const VocabShard& vocab) {
  const float max = MaxLogit(logits, vocab.count);
  if (!std::isfinite(max)) return {.score = max};
  return {max, vocab.first + FindAtLeast(logits, 0, vocab.count, max)};
}

float GumbelNoise(float uniform) { return -std::log(-std::log1p(-uniform)); }

Candidate NoisyArgmax(const Draw& draw, const VocabShard& vocab) {
  // The most likely token is always kept, so the winner scores no less.
  float bar = GumbelNoise(NoiseUniform(draw.key, draw.greatest.token));
  Candidate best;
  ForEachKept(draw.logits, vocab.count, draw.floor, [&](int i) {
    const float scaled = draw.Scaled(draw.logits[i]);
    const float uniform = NoiseUniform(draw.key, vocab.first + i);
    // The noise is below -log(uniform), so the exponent alone rules out nearly
    // every token. One more unit covers rounding.
    const int halvings = 127 - (std::bit_cast<int32_t>(uniform) >> 23);
    if (scaled + (halvings + 1) * std::numbers::ln2_v<float> < bar) return;
    const float score = scaled + GumbelNoise(uniform);
    if (score > best.score) best = {score, vocab.first + i};
    bar = std::max(bar, score);
  });
  return best;
}

// Each row's best candidate of any rank. Lower ranks have the lower ids.
std::vector<Candidate> BestOfRanks(const std::vector<Candidate>& own,
                                   Communicator& communicator) {
  const std::vector<Candidate> all = GatherFromRanks(communicator, own);
  std::vector<Candidate> best(own.size());
  for (size_t i = 0; i < all.size(); ++i) {
    Candidate& row = best[i % own.size()];
    if (std::isnan(all[i].score) || all[i].score > row.score) row = all[i];
  }
  return best;
}

bool HasPenalties(const SamplingState& state) {
  return state.repetition_penalty != 1 || state.frequency_penalty != 0 ||
         state.presence_penalty != 0;
}

class CpuSampler final : public Sampler {
 public:
  CpuSampler(const SamplerSpec& spec, ThreadPool& pool)
      : vocab_(spec.vocab), pool_(pool), occurrences_(pool.size()) {}

  void Sample(const SlotTable& slots, const SampleArgs& args,
              Communicator& communicator) override {
    const int rows = args.logits.rows;
    if (rows == 0) return;
    const SamplingStages& stages = args.stages;
    float* adjusted =
        adjusted_.Reserve(stages.adjust ? int64_t{rows} * vocab_.count : 0);
    std::vector<const float*> logits(rows);
    std::vector<Candidate> own(rows);
    pool_.Run(rows, [&](int64_t row, int thread) {
      if (args.rows[row].slot == kNone) return;
      logits[row] = args.logits.Row<float>(row);
      if (stages.adjust) {
        logits[row] = Adjust(slots, args.rows[row], logits[row],
                             adjusted + row * vocab_.count, thread);
      }
      own[row] = Argmax(logits[row], vocab_);
    });
    const std::vector<Candidate> greatest = BestOfRanks(own, communicator);
    for (int row = 0; row < rows; ++row) args.tokens[row] = greatest[row].token;
    if (!stages.noise) return;

    std::vector<Draw> draws;
    for (int row = 0; row < rows; ++row) {
      const auto [slot, position] = args.rows[row];
      if (greatest[row].token == kNone || slot == kNone) continue;
      const SamplingState& state = slots.sampling[slot];
      if (state.temperature < kGreedyTemperature) continue;
      const int output_index = position - slots.sequences[slot].prompt_length;
      Draw& draw = draws.emplace_back(
          Draw{row, logits[row], &state, DrawKey(state.noise_key, output_index),
               greatest[row]});
      if (stages.min_p && state.min_p > 0) {
        draw.floor =
            std::max(draw.floor, draw.greatest.score +
                                     state.temperature * std::log(state.min_p));
      }
    }
    if (stages.top_k) RaiseFloors(Filter::kTopK, draws, communicator);
    if (stages.top_p) RaiseFloors(Filter::kTopP, draws, communicator);

    pool_.Run(draws.size(), [&](int i, int /*thread*/) {
      own[draws[i].row] = NoisyArgmax(draws[i], vocab_);
    });
    const std::vector<Candidate> drawn = BestOfRanks(own, communicator);
    for (const Draw& draw : draws)
      args.tokens[draw.row] = drawn[draw.row].token;
  }

  void Logprobs(const LogprobArgs& args, Communicator& communicator) override {
    ComputeLogprobs(vocab_, args, communicator, pool_);
  }

 private:
  bool Owns(int32_t token) const {
    return token >= vocab_.first && token - vocab_.first < vocab_.count;
  }

  // Returns `raw` if the row needs no adjustment, and otherwise `out`.
  const float* Adjust(const SlotTable& slots, const SampleRow& row,
                      const float* raw, float* out, int thread) {
    const SamplingState& state = slots.sampling[row.slot];
    const int prompt_length = slots.sequences[row.slot].prompt_length;
    const bool ban = row.position - prompt_length < state.min_tokens;
    if (state.num_biases == 0 && !ban && !HasPenalties(state)) return raw;
    std::copy_n(raw, vocab_.count, out);
    for (const auto& [token, bias] :
         std::span(slots.BiasesOf(row.slot), state.num_biases)) {
      if (Owns(token)) out[token - vocab_.first] += bias;
    }
    for (const int32_t token : std::span(slots.StopTokensOf(row.slot),
                                         ban ? state.num_stop_tokens : 0)) {
      // A subtraction, so that a ban hides neither NaN nor +inf.
      if (Owns(token)) out[token - vocab_.first] -= INFINITY;
    }
    if (HasPenalties(state)) {
      ApplyPenalties(std::span(slots.TokensOf(row.slot), row.position),
                     prompt_length, state, out, occurrences_[thread]);
    }
    return out;
  }

  // `occurrences` is 1 + a token's count in the output, or 0 if it is not in
  // the history at all. It is all zeros between calls.
  void ApplyPenalties(std::span<const int32_t> history, size_t prompt_length,
                      const SamplingState& state, float* logits,
                      std::vector<int32_t>& occurrences) const {
    occurrences.resize(vocab_.count);
    for (size_t i = 0; i < history.size(); ++i) {
      if (!Owns(history[i])) continue;
      int32_t& seen = occurrences[history[i] - vocab_.first];
      seen = std::max(seen, 1) + (i >= prompt_length ? 1 : 0);
    }
    for (const int32_t token : history) {
      const int index = token - vocab_.first;
      if (!Owns(token) || occurrences[index] == 0) continue;
      if (std::isfinite(logits[index])) {
        // An extreme penalty must not make a good row look broken.
        logits[index] =
            std::clamp(Penalize(logits[index], state, occurrences[index] - 1),
                       -FLT_MAX, FLT_MAX);
      }
      occurrences[index] = 0;
    }
  }

  void RaiseFloors(Filter filter, std::span<Draw> draws,
                   Communicator& communicator) {
    std::vector<Selection> selections;
    for (Draw& draw : draws) {
      if (filter == Filter::kTopK ? draw.state->top_k > 0
                                  : draw.state->top_p < 1) {
        selections.push_back({&draw, filter});
      }
    }
    const int count = selections.size();
    constexpr int kFirstShift = 2 * kDigitBits;
    for (int shift = kFirstShift; shift >= 0; shift -= kDigitBits) {
      bins_.assign(std::max(count * kBins, 1), 0);
      pool_.Run(count, [&](int i, int /*thread*/) {
        selections[i].Count(vocab_.count, shift, &bins_[i * kBins]);
      });
      if (communicator.size() > 1) {
        communicator.AllReduce(bins_.data(), bins_.size(), DType::kInt64);
        if (!communicator.status().ok()) return;
      }
      for (int i = 0; i < count; ++i) {
        if (shift == kFirstShift) selections[i].SetTarget(&bins_[i * kBins]);
        selections[i].PickDigit(&bins_[i * kBins]);
      }
    }
    for (const Selection& selection : selections) {
      selection.draw->floor = FromSortKey(selection.prefix);
    }
  }

  VocabShard vocab_;
  ThreadPool& pool_;
  Scratch adjusted_;
  std::vector<std::vector<int32_t>> occurrences_;  // For each thread.
  std::vector<int64_t> bins_;
};

}  // namespace

std::unique_ptr<Sampler> CreateSampler(const SamplerSpec& spec,
                                       ThreadPool& pool) {
  return std::make_unique<CpuSampler>(spec, pool);
}

}  // namespace quire::cpu
