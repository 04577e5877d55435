#include "coordinator/cli/bench/report.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/strings/str_format.h"
#include "common/json_field.h"

namespace quire {
namespace {

struct Latency {
  const char* key;
  const char* title;
  std::vector<float> Measurements::* samples;
};

constexpr std::array<Latency, 4> kLatencies = {{
    {"first_token_ms", "first token", &Measurements::first_token_ms},
    {"token_ms", "per later token", &Measurements::token_ms},
    {"gap_ms", "between chunks", &Measurements::gap_ms},
    {"request_ms", "whole request", &Measurements::total_ms},
}};

std::string FormatLatency(const Latency& latency, std::vector<float>& samples,
                          bool json) {
  if (samples.empty()) return "";
  std::ranges::sort(samples);
  const double mean =
      std::accumulate(samples.begin(), samples.end(), 0.0) / samples.size();
  const double p50 = Percentile(samples, 50);
  const double p90 = Percentile(samples, 90);
  const double p99 = Percentile(samples, 99);
  if (json) {
    return absl::StrFormat(
        R"(,"%s":{"mean":%.3f,"p50":%.3f,"p90":%.3f,"p99":%.3f,"max":%.3f})",
        latency.key, mean, p50, p90, p99, samples.back());
  }
  return absl::StrFormat("  %-16s%10.2f%10.2f%10.2f%10.2f%10.2f\n",
                         latency.title, mean, p50, p90, p99, samples.back());
}

std::string FormatAcceptance(const DraftAcceptance& acceptance, bool json) {
  return json ? absl::StrFormat(
                    R"(,"draft_acceptance":%.4f,"tokens_per_round":%.3f)",
                    acceptance.rate, acceptance.tokens_per_round)
              : absl::StrFormat(
                    "  %.1f%% of drafts accepted, %.2f tokens a round\n",
                    100 * acceptance.rate, acceptance.tokens_per_round);
}

}  // namespace

double Percentile(std::span<const float> sorted, double percent) {
  const double rank = percent / 100 * (sorted.size() - 1);
  const auto below = static_cast<size_t>(rank);
  const size_t above = std::min(below + 1, sorted.size() - 1);
  return sorted[below] + (rank - below) * (sorted[above] - sorted[below]);
}

std::string FormatReport(const Workload& workload, Measurements measurements,
                         bool json) {
  const double requests_per_second =
      measurements.completed / measurements.seconds;
  const double tokens_per_second = requests_per_second * workload.output_len;
  std::string details;
  for (const Latency& latency : kLatencies) {
    details += FormatLatency(latency, measurements.*latency.samples, json);
  }
  if (measurements.acceptance)
    details += FormatAcceptance(*measurements.acceptance, json);
  if (json) {
    return absl::StrFormat(
        R"({"workload":%s,"input_len":%d,"output_len":%d,"clients":%d,"completed":%d,"abandoned":%d,"failed":%d,)"
        R"("seconds":%.4f,"requests_per_s":%.3f,"tokens_per_s":%.3f%s})"
        "\n",
        ToJsonString(workload.name), workload.input_len, workload.output_len,
        workload.clients, measurements.completed, measurements.abandoned,
        measurements.failed, measurements.seconds, requests_per_second,
        tokens_per_second, details);
  }
  return absl::StrFormat(
      "%s: %d tokens in, %d out, %d at a time\n"
      "  %d completed, %d abandoned, %d failed in %.2f s\n"
      "  %.1f output tokens a second, %.2f requests a second\n"
      "  milliseconds          mean       p50       p90       p99       "
      "max\n%s",
      workload.name, workload.input_len, workload.output_len, workload.clients,
      measurements.completed, measurements.abandoned, measurements.failed,
      measurements.seconds, tokens_per_second, requests_per_second, details);
}

}  // namespace quire
