#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <set>
#include <string>
#include <utility>

#include "kernels/sampling_math.h"
#include "tests/kernels/sampling/reference.h"
#include "tests/kernels/sampling/sampler_group.h"

namespace quire {
namespace {

using Cases = std::vector<SamplingCase>;
using Tokens = std::vector<int32_t>;

constexpr SamplingStages kAllStages{true, true, true, true, true};

// In [-scale, scale), with every bit of a float in use.
std::vector<float> Logits(int vocab, uint64_t seed, float scale) {
  std::vector<float> logits(vocab);
  for (int i = 0; i < vocab; ++i) {
    logits[i] = ((RandomBits(seed, i) >> 11) * 0x1p-52 - 1) * scale;
  }
  return logits;
}

SamplingCase Case(std::vector<float> logits, SamplingParams params) {
  return {std::move(logits), {.tokens = {0}, .sampling = std::move(params)}};
}

Cases WithSeeds(const SamplingCase& row, int count) {
  Cases cases(count, row);
  for (int i = 0; i < count; ++i) {
    cases[i].sequence.sampling.seed = i / 2;
    cases[i].sequence.sampling.choice = i % 2;
  }
  return cases;
}

SamplingStages StagesOf(const SamplingParams& params) {
  return {.adjust = params.repetition_penalty != 1 ||
                    params.frequency_penalty != 0 ||
                    params.presence_penalty != 0 ||
                    !params.logit_bias.empty() || params.min_tokens > 0,
          .noise = params.temperature >= kGreedyTemperature,
          .min_p = params.min_p > 0,
          .top_k = params.top_k > 0,
          .top_p = params.top_p < 1};
}

Tokens ReferenceTokens(const Cases& cases) {
  Tokens tokens;
  for (const SamplingCase& row : cases) tokens.push_back(ReferenceToken(row));
  return tokens;
}

// Pearson's test, which a right sampler fails once in 30,000 sets of seeds.
testing::AssertionResult Follows(const Tokens& tokens,
                                 const std::vector<double>& probabilities) {
  std::vector<int> counts(probabilities.size());
  for (const int32_t token : tokens) {
    if (token < 0 || token >= std::ssize(counts) || probabilities[token] == 0) {
      return testing::AssertionFailure() << "drew excluded token " << token;
    }
    ++counts[token];
  }
  // Tokens that are too rare for the test share a cell with the next.
  std::vector<std::pair<double, int>> cells(1);
  for (size_t token = 0; token < counts.size(); ++token) {
    const double expected = probabilities[token] * tokens.size();
    if (cells.back().first >= 10 && expected >= 10) cells.emplace_back();
    cells.back().first += expected;
    cells.back().second += counts[token];
  }
  double statistic = 0;
  for (const auto& [expected, seen] : cells) {
    statistic += (seen - expected) * (seen - expected) / expected;
  }
  // Wilson and Hilferty's quantile, at four standard deviations.
  const double freedom = cells.size() - 1;
  const double variance = 2 / (9 * freedom);
  const double limit =
      freedom * std::pow(1 - variance + 4 * std::sqrt(variance), 3);
  if (statistic < limit) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "chi-square is " << statistic << ", over " << limit;
}

// Settings, histories and shapes of logits that vary from row to row.
Cases MixedCases(int vocab, int count) {
  Cases cases;
  for (int i = 0; i < count; ++i) {
    uint64_t counter = 0;
    const auto below = [&](int limit) -> int32_t {
      return RandomBits(vocab + i, counter++) % limit;
    };
    const auto pick = [&]<typename T>(std::initializer_list<T> values) {
      return values.begin()[below(values.size())];
    };
    SamplingCase row =
        Case(Logits(vocab, i, pick({0.01F, 3.0F, 30.0F})),
             {.temperature = pick({0.0F, 0.6F, 0.6F, 1.0F, 2.0F}),
              .top_k = pick({0, 0, 1, 20, 20, 700, 5000, vocab + 1}),
              .top_p = pick({1.0F, 0.95F, 0.3F}),
              .min_p = pick({0.0F, 0.0F, 0.05F}),
              .repetition_penalty = pick({1.0F, 1.3F, 0.8F}),
              .frequency_penalty = pick({0.0F, 0.4F, -0.4F}),
              .presence_penalty = pick({0.0F, 0.7F, -0.7F}),
              .seed = RandomBits(7, i),
              .logit_bias = {{below(vocab - 1), 2.5F}, {vocab - 1, -1}},
              .min_tokens = pick({0, 1000}),
              .stop_tokens = {below(vocab), below(vocab)}});
    const float offset = pick({0.0F, -40.0F, 12.0F});
    for (float& logit : row.logits) logit += offset;
    row.sequence.prompt_length = 1 + below(300);
    while (row.sequence.tokens.size() < 600) {
      row.sequence.tokens.insert(row.sequence.tokens.end(), 1 + below(3),
                                 below(vocab));
    }
    row.sequence.drafts.assign(below(3), below(vocab));
    row.dead = i % 13 == 12;
    cases.push_back(std::move(row));
  }
  return cases;
}

class SamplerTest : public testing::TestWithParam<SamplerGroup> {
 protected:
  void SetUp() override {
    if (!GetParam().available()) GTEST_SKIP() << "There is no GPU.";
  }

  static Tokens Sample(const Cases& cases, SamplingStages stages = kAllStages) {
    return GetParam().Sample(cases, stages);
  }
  static std::set<int32_t> Support(const SamplingCase& row) {
    const Tokens tokens = Sample(WithSeeds(row, 64));
    return {tokens.begin(), tokens.end()};
  }
  static void ExpectLogprobs(const Cases& cases, const Tokens& tokens,
                             int num_top);
};

class DistributionTest : public SamplerTest {};

TEST_P(DistributionTest, FollowsEachSetting) {
  const std::pair<const char*, SamplingParams> settings[] = {
      {"temperature", {.temperature = 0.6F}},
      {"top_k", {.top_k = 5}},
      {"top_p", {.top_p = 0.7F}},
      {"min_p", {.min_p = 0.3F}},
      {"repetition", {.repetition_penalty = 3}},
      {"frequency", {.frequency_penalty = 0.6F}},
      {"presence", {.presence_penalty = 1.5F}},
      {"bias", {.logit_bias = {{1, 2}, {14, -100}}}},
      {"min_tokens", {.min_tokens = 7, .stop_tokens = {0, 9, 9}}},
      {"all",
       {.temperature = 1.4F,
        .top_k = 10,
        .top_p = 0.85F,
        .min_p = 0.1F,
        .repetition_penalty = 1.5F,
        .frequency_penalty = 0.2F,
        .presence_penalty = -0.5F,
        .logit_bias = {{3, 1.5F}},
        .min_tokens = 7,
        .stop_tokens = {9}}}};
  SamplingCase row{{1.5F, -1, 0.2F, -0.6F, 1.1F, 0, 0.7F, -1.4F, 0.4F, 1.3F,
                    -0.3F, 0.9F, -0.8F, 0.5F, 1.2F},
                   {.tokens = {0, 3, 11, 4, 4, 14, 4, 10},
                    .drafts = {14},
                    .prompt_length = 3}};
  const std::vector<double> plain = ReferenceProbabilities(row);
  for (const auto& [name, params] : settings) {
    row.sequence.sampling = params;
    const Tokens tokens = Sample(WithSeeds(row, 1200), StagesOf(params));
    EXPECT_TRUE(Follows(tokens, ReferenceProbabilities(row))) << name;
    EXPECT_FALSE(Follows(tokens, plain)) << name << " is too weak to test";
  }
}

TEST_P(DistributionTest, PositionsHaveIndependentNoise) {
  Cases cases(600, Case(Logits(9, 1, 1), {.seed = 5}));
  for (size_t i = 0; i < cases.size(); ++i) cases[i].sequence.drafts.resize(i);
  EXPECT_TRUE(Follows(Sample(cases, {.noise = true}),
                      ReferenceProbabilities(cases.front())));
}

// The same tokens, then, on both backends and with any number of ranks.
TEST_P(SamplerTest, MixedBatchGivesTheReferenceTokens) {
  static const Cases cases = MixedCases(9001, 80);
  static const Tokens expected = ReferenceTokens(cases);
  EXPECT_EQ(Sample(cases), expected);
}

TEST_P(SamplerTest, LargeVocabularyGivesTheReferenceTokens) {
  static const Cases cases = [] {
    Cases rows = MixedCases(151936, 4);
    rows.push_back(Case(Logits(151936, 1, 0.01F),
                        {.temperature = 0.6F, .top_k = 20, .top_p = 0.95F}));
    rows.push_back(Case(Logits(151936, 2, 4), {.top_p = 0.9F}));
    rows.push_back(Case(Logits(151936, 3, 4), {.top_k = 2}));
    rows.back().logits[151935] = rows.back().logits[140000] = 5;
    return rows;
  }();
  static const Tokens expected = ReferenceTokens(cases);
  EXPECT_EQ(Sample(cases), expected);
}

TEST_P(SamplerTest, StagesDecideWhatApplies) {
  const SamplingParams all{
      .top_k = 30, .top_p = 0.4F, .min_p = 0.5F, .logit_bias = {{700, 5}}};
  const SamplingParams parts[] = {
      {.temperature = 0},   {},
      {.top_k = all.top_k}, {.top_p = all.top_p},
      {.min_p = all.min_p}, {.logit_bias = all.logit_bias}};
  const std::vector<float> logits = Logits(1003, 3, 2);
  for (const SamplingParams& part : parts) {
    const Cases plain = WithSeeds(Case(logits, part), 8);
    const Tokens expected = ReferenceTokens(plain);
    EXPECT_EQ(Sample(WithSeeds(Case(logits, all), 8), StagesOf(part)),
              expected);
    EXPECT_EQ(Sample(plain, kAllStages), expected);
  }
}

TEST_P(SamplerTest, TiedArgmaxGoesToTheLowestId) {
  Cases cases(4, Case(std::vector<float>(9001, -1), {.temperature = 0}));
  cases[1].logits[8999] = cases[1].logits[4700] = cases[1].logits[4400] = 2;
  cases[2].logits[130] = -0.0F;
  cases[2].logits[131] = cases[2].logits[8000] = 0;
  cases[3].logits[9000] = -0.5F;
  EXPECT_EQ(Sample(cases, {}), (Tokens{0, 4400, 130, 9000}));
  EXPECT_EQ(Sample(cases), (Tokens{0, 4400, 130, 9000}));
}

TEST_P(SamplerTest, FiltersKeepTiesAndNothingBelowThem) {
  std::vector<float> logits(700, -INFINITY);
  logits[5] = 0.5F;
  logits[6] = logits[699] = 0;
  logits[300] = -0.0F;
  logits[7] = logits[500] = -FLT_MIN;
  const std::set<int32_t> kept = {5, 6, 300, 699};
  EXPECT_EQ(Support(Case(logits, {.top_k = 2})), kept);
  EXPECT_EQ(Support(Case(logits, {.top_p = 0.3F})), kept);
  EXPECT_EQ(Support(Case(logits, {.top_k = 100})),
            (std::set{5, 6, 7, 300, 500, 699}));
}

TEST_P(SamplerTest, TopKKeepsAnyNumberOfTies) {
  Cases cases;
  for (const int ties : {511, 512, 513, 3000}) {
    SamplingCase row = Case(std::vector<float>(3001, 0.99F), {.top_k = 3});
    std::fill_n(row.logits.rbegin(), ties, 1.0F);
    for (const SamplingCase& seeded : WithSeeds(row, 6))
      cases.push_back(seeded);
  }
  EXPECT_EQ(Sample(cases), ReferenceTokens(cases));
}

TEST_P(SamplerTest, ExtremeSettingsKeepTheMostLikelyToken) {
  std::vector<float> logits = Logits(700, 4, 30);
  logits[444] = 30.01F;
  const SamplingParams extremes[] = {{.temperature = 1e-30F},
                                     {.temperature = kGreedyTemperature},
                                     {.temperature = 1e30F, .top_k = 1},
                                     {.top_p = 1e-30F},
                                     {.min_p = 1}};
  for (const SamplingParams& params : extremes) {
    EXPECT_EQ(Support(Case(logits, params)), std::set{444});
  }
  logits[0] = 20;
  EXPECT_EQ(Support(Case(logits, {.repetition_penalty = 2e-38F})), std::set{0});
  logits[3] = logits[600] = 1e30F;
  EXPECT_EQ(Support(Case(logits, {.temperature = 2e-5F, .top_p = 0.9F})),
            (std::set{3, 600}));
}

TEST_P(SamplerTest, BanEndsAtMinTokens) {
  Cases cases(2, Case({0, 5, 1},
                      {.temperature = 0, .min_tokens = 2, .stop_tokens = {1}}));
  cases[0].sequence.drafts = {0};
  cases[1].sequence.drafts = {0, 0};
  EXPECT_EQ(Sample(cases), (Tokens{2, 1}));
}

TEST_P(SamplerTest, BrokenRowsFailAlone) {
  for (const float temperature : {0.0F, 1.0F}) {
    Cases cases(8, Case(Logits(5000, 5, 3), {.temperature = temperature,
                                             .top_k = 9,
                                             .top_p = 0.9F,
                                             .min_tokens = 1,
                                             .stop_tokens = {77}}));
    cases[1].logits[0] = NAN;
    cases[2].logits[4999] = -NAN;
    cases[3].logits[3000] = INFINITY;
    cases[4].logits.assign(5000, -INFINITY);
    cases[5].logits[77] = NAN;
    cases[6].dead = true;
    Tokens expected(8, kNone);
    expected[0] = expected[7] = ReferenceToken(cases[0]);
    EXPECT_EQ(Sample(cases), expected);
    if (temperature == 0) {
      EXPECT_EQ(Sample(cases, {}), expected);
    }
  }
}

void SamplerTest::ExpectLogprobs(const Cases& cases, const Tokens& tokens,
                                 int num_top) {
  const auto close = [](float actual, float expected) {
    return actual == expected || std::abs(actual - expected) < 2e-5F;
  };
  const auto records = GetParam().Logprobs(cases, tokens, num_top);
  for (size_t row = 0; row < cases.size(); ++row) {
    if (tokens[row] == kNone) continue;
    SCOPED_TRACE(row);
    const LogprobRecord expected =
        ReferenceLogprobs(cases[row].logits, tokens[row]);
    EXPECT_PRED2(close, records[row].logprob, expected.logprob);
    EXPECT_EQ(records[row].rank, expected.rank);
    for (int i = 0; i < num_top; ++i) {
      EXPECT_EQ(records[row].top[i].token, expected.top[i].token);
      EXPECT_PRED2(close, records[row].top[i].logprob, expected.top[i].logprob);
    }
  }
}

TEST_P(SamplerTest, LogprobsMatchTheReference) {
  Cases cases = MixedCases(9001, 6);
  cases[1].logits.assign(9001, 1.5F);
  for (float& logit : cases[2].logits) logit = std::round(logit);
  cases[3].logits.assign(9001, -INFINITY);
  cases[3].logits[8000] = -3;
  for (int i = 0; i < 30; ++i) cases[4].logits[260 + i] = 50 + i % 7;
  for (const int num_top : {0, 1, kMaxTopLogprobs}) {
    ExpectLogprobs(cases, {9000, 17, 4501, 2, 0, kNone}, num_top);
  }
}

TEST_P(SamplerTest, LogprobsAtExtremeSizes) {
  ExpectLogprobs({Case(Logits(151936, 8, 12), {})}, {151935}, kMaxTopLogprobs);
  Tokens tokens(300);
  for (int row = 0; row < 300; ++row) tokens[row] = row % 5;
  ExpectLogprobs(MixedCases(5, 300), tokens, 7);
}

std::string GroupName(const testing::TestParamInfo<SamplerGroup>& info) {
  return (info.param.on_gpu ? "Cuda" : "Cpu") +
         std::to_string(info.param.num_ranks);
}

INSTANTIATE_TEST_SUITE_P(Ranks, DistributionTest,
                         testing::Values(SamplerGroup{false, 1},
                                         SamplerGroup{false, 2},
                                         SamplerGroup{true, 1},
                                         SamplerGroup{true, 2}),
                         GroupName);
INSTANTIATE_TEST_SUITE_P(
    Ranks, SamplerTest,
    testing::Values(SamplerGroup{false, 1}, SamplerGroup{false, 2},
                    SamplerGroup{false, 3}, SamplerGroup{true, 1},
                    SamplerGroup{true, 2}, SamplerGroup{true, 3}),
    GroupName);

}  // namespace
}  // namespace quire
