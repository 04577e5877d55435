#include "tests/kernels/sampling/reference.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>

#include "kernels/sampling_math.h"

namespace quire {
namespace {

int PromptLength(const TestSequence& sequence) {
  return sequence.prompt_length < 0 ? sequence.tokens.size()
                                    : sequence.prompt_length;
}

int OutputLength(const TestSequence& sequence) {
  return sequence.tokens.size() + sequence.drafts.size() -
         PromptLength(sequence);
}

std::vector<double> Adjusted(const SamplingCase& row) {
  const TestSequence& sequence = row.sequence;
  const SamplingParams& params = sequence.sampling;
  std::vector<double> x(row.logits.begin(), row.logits.end());
  for (const TokenBias& entry : params.logit_bias) x[entry.token] += entry.bias;
  if (OutputLength(sequence) < params.min_tokens) {
    for (const int32_t token : params.stop_tokens) x[token] = -HUGE_VAL;
  }
  std::map<int32_t, int> times_in_output;
  int index = 0;
  for (const auto* part : {&sequence.tokens, &sequence.drafts}) {
    for (const int32_t token : *part) {
      times_in_output[token] += index++ >= PromptLength(sequence) ? 1 : 0;
    }
  }
  for (const auto& [token, times] : times_in_output) {
    x[token] *= std::pow(params.repetition_penalty, x[token] > 0 ? -1 : 1);
    x[token] -= double{params.frequency_penalty} * times;
    if (times > 0) x[token] -= params.presence_penalty;
  }
  return x;
}

// Takes weights relative to the most likely token's.
double LeastKept(std::vector<double> weights, const SamplingParams& params) {
  std::erase_if(weights, [&](double weight) { return weight < params.min_p; });
  std::sort(weights.data(), weights.data() + weights.size(), std::greater());
  if (params.top_k > 0 && params.top_k < std::ssize(weights)) {
    const double last = weights[params.top_k - 1];
    while (weights.back() < last) weights.pop_back();
  }
  if (params.top_p >= 1) return weights.back();
  double missing =
      params.top_p * std::accumulate(weights.begin(), weights.end(), 0.0);
  for (const double weight : weights) {
    missing -= weight;
    if (missing <= 0) return weight;
  }
  return weights.back();
}

}  // namespace

std::vector<double> ReferenceProbabilities(const SamplingCase& row) {
  const SamplingParams& params = row.sequence.sampling;
  const std::vector<double> x = Adjusted(row);
  const auto peak = std::max_element(x.begin(), x.end());
  std::vector<double> weights(x.size());
  if (params.temperature < kGreedyTemperature) {
    weights[peak - x.begin()] = 1;
    return weights;
  }
  for (size_t i = 0; i < x.size(); ++i) {
    weights[i] = std::exp((x[i] - *peak) / params.temperature);
  }
  const double least = LeastKept(weights, params);
  for (double& weight : weights) weight = weight < least ? 0 : weight;
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight /= total;
  return weights;
}

// A race of exponential clocks, which is what Gumbel-max amounts to.
int32_t ReferenceToken(const SamplingCase& row) {
  if (row.dead) return kNone;
  const SamplingParams& params = row.sequence.sampling;
  const uint64_t key =
      DrawKey(NoiseKey(params.seed, params.choice), OutputLength(row.sequence));
  const std::vector<double> rates = ReferenceProbabilities(row);
  int32_t winner = kNone;
  double earliest = HUGE_VAL;
  for (int32_t token = 0; token < std::ssize(rates); ++token) {
    if (rates[token] == 0) continue;
    const double u = NoiseUniform(key, token);
    const double time = -std::log1p(-u) / rates[token];
    if (time < earliest) winner = token;
    earliest = std::min(earliest, time);
  }
  return winner;
}

LogprobRecord ReferenceLogprobs(const std::vector<float>& logits,
                                int32_t token) {
  const double max = *std::max_element(logits.begin(), logits.end());
  double sum = 0;
  LogprobRecord record{.rank = 1};
  for (const float logit : logits) {
    sum += std::exp(logit - max);
    if (logit > logits[token]) ++record.rank;
  }
  const auto logprob = [&](int32_t id) -> float {
    return logits[id] - max - std::log(sum);
  };
  record.logprob = logprob(token);
  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const int known = std::min<int>(kMaxTopLogprobs, ids.size());
  std::partial_sort(
      ids.begin(), ids.begin() + known, ids.end(), [&](int32_t a, int32_t b) {
        return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
      });
  for (int i = 0; i < kMaxTopLogprobs; ++i) {
    record.top[i] = i < known ? TokenLogprob{ids[i], logprob(ids[i])}
                              : TokenLogprob{kNone, -INFINITY};
  }
  return record;
}

}  // namespace quire
