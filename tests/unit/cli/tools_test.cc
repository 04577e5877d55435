// The parts of `quire bench` and `quire top` that need no server.

#include <set>

#include "common/json_field.h"
#include "coordinator/cli/bench/completion_stream.h"
#include "coordinator/cli/bench/report.h"
#include "coordinator/cli/client/top.h"
#include "tests/unit/common/test_support.h"

namespace quire {
namespace {

TEST(BenchTest, ReadsAStreamCutAnywhere) {
  constexpr std::string_view kReply =
      ": comment\n\ndata: "
      "{\"choices\":[{\"text\":\"\\\"error\\\"\"}],\"usage\":null}\r\n\r\n"
      "data:{\"choices\":[{\"text\":\"error\"}]}\n\n"
      "data: {\"choices\":[],\"usage\":{\"completion_tokens\": 2}}\n\ndata: "
      "[DONE]\n\n";
  for (size_t cut = 0; cut <= kReply.size(); ++cut) {
    Attempt attempt;
    CompletionStream stream;
    stream.Feed(kReply.substr(0, cut), attempt);
    stream.Feed(kReply.substr(cut), attempt);
    EXPECT_TRUE(stream.done());
    EXPECT_EQ(attempt.error, "");
    EXPECT_EQ(attempt.gaps_ms.size(), 1);
    EXPECT_EQ(attempt.output_tokens, 2);
  }
}

TEST(BenchTest, ShortAndBrokenRepliesAreFailures) {
  LoadRun run({.output_len = 2});
  for (const char* ending : {R"({"error":{"message":"lost"}})",
                             R"({"usage":{"completion_tokens":1}})",
                             R"({"usage":{"completion_tokens":2}})"}) {
    Attempt attempt;
    CompletionStream().Feed(
        std::string("data: {\"text\":\"\"}\ndata: ") + ending + "\n", attempt);
    run.Record(attempt);
  }
  const Measurements measurements = run.TakeMeasurements();
  EXPECT_EQ(measurements.completed, 1);
  EXPECT_EQ(measurements.failed, 2);
  EXPECT_EQ(measurements.first_error, R"({"message":"lost"})");
}

TEST(BenchTest, HandsOutDistinctPromptsAndTheExactShareToAbandon) {
  LoadRun run(
      {.input_len = 16, .requests = 200, .abandon = 0.1, .vocab_size = 50});
  std::set<std::vector<int32_t>> prompts;
  int abandoned = 0;
  while (const std::optional<Attempt> attempt = run.Next()) {
    prompts.insert(attempt->prompt);
    abandoned += attempt->abandon ? 1 : 0;
    EXPECT_LT(std::ranges::max(attempt->prompt), 50);
  }
  EXPECT_EQ(prompts.size(), 200);
  EXPECT_EQ(abandoned, 20);
}

TEST(BenchTest, ReportsRatesAndPercentiles) {
  const Measurements measurements{
      .seconds = 2, .completed = 4, .first_token_ms = {40, 10, 30, 20}};
  const JsonField report =
      JsonField::ParseObject(
          FormatReport({.name = "w", .output_len = 100}, measurements, true))
          .value();
  EXPECT_EQ(report["tokens_per_s"].Number(), 200);
  EXPECT_EQ(report["first_token_ms"]["p50"].Number(), 25);
  EXPECT_EQ(report["first_token_ms"]["p90"].Number(), 37);
  EXPECT_FALSE(report["token_ms"].present());
}

TEST(TopTest, ShowsLevelsAndRatesForEachReplica) {
  const MetricsSnapshot before =
      ParseMetrics(R"(vllm:generation_tokens_total{engine="0"} 100
vllm:generation_tokens_total{engine="1"} 0)");
  const MetricsSnapshot now = ParseMetrics(R"(# HELP x{engine="7"} 1
broken{engine="
vllm:generation_tokens_total{model_name="a \"b\"}, c",engine="0"} 300 1700000000
vllm:generation_tokens_total{engine="1"} 2e1
vllm:num_requests_running{engine="0"} 3
vllm:kv_cache_usage_perc{engine="0"} 0.5
vllm:prefix_cache_hits_total{engine="0"} 1
vllm:prefix_cache_queries_total{engine="0"} 4
quire:replica_ready{engine="0"} 1
vllm:spec_decode_num_drafts_total{engine="0"} 2
vllm:spec_decode_num_draft_tokens_total{engine="0"} 10
vllm:spec_decode_num_accepted_tokens_total{engine="0"} 4
quire:replica_ready{engine="1"} 0
)");
  EXPECT_EQ(RenderTop(before, now, 2), R"(a "b"}, c

REPLICA STATE  RUNNING WAITING    KV  HITS  PROMPT/S  OUTPUT/S  BUSY PREEMPTED ACCEPT
0       ready        3       0   50%   25%         0       100    0%         0    40%
1       down         0       0    0%     -         0        10    0%         0      -
all     1/2          3       0   25%   25%         0       110    0%         0    40%
)");
}

}  // namespace
}  // namespace quire
