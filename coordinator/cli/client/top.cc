#include "coordinator/cli/client/top.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>

#include "absl/strings/str_format.h"
#include "common/status.h"

namespace quire {
namespace {

std::string Percent(double part, double whole) {
  return whole > 0 ? absl::StrFormat("%.0f%%", 100 * part / whole) : "-";
}

// `replicas` is how many the metrics are summed over.
std::string RenderRow(const std::string& name, const ReplicaMetrics& before,
                      const ReplicaMetrics& now, double seconds, int replicas) {
  const auto growth = [&](std::string_view counter) {
    return CounterGrowth(before, now, counter);
  };
  const std::optional<DraftAcceptance> acceptance =
      AcceptanceBetween(before, now);
  const double ready = MetricValue(now, "quire:replica_ready", replicas);
  const std::string state = replicas > 1
                                ? absl::StrFormat("%.0f/%d", ready, replicas)
                            : ready > 0 ? "ready"
                                        : "down";
  return absl::StrFormat(
      "%-7s %-6s %7.0f %7.0f %5s %5s %9.0f %9.0f %5s %9.0f %6s\n", name, state,
      MetricValue(now, "vllm:num_requests_running"),
      MetricValue(now, "vllm:num_requests_waiting"),
      Percent(MetricValue(now, "vllm:kv_cache_usage_perc"), replicas),
      Percent(MetricValue(now, "vllm:prefix_cache_hits_total"),
              MetricValue(now, "vllm:prefix_cache_queries_total")),
      growth("vllm:prompt_tokens_total") / seconds,
      growth("vllm:generation_tokens_total") / seconds,
      Percent(std::min(growth("quire:device_busy_seconds_total"),
                       seconds * replicas),
              seconds * replicas),
      MetricValue(now, "vllm:num_preemptions_total"),
      acceptance ? Percent(acceptance->rate, 1) : "-");
}

}  // namespace

std::string RenderTop(const MetricsSnapshot& before, const MetricsSnapshot& now,
                      double seconds) {
  std::string table = now.model +
                      "\n\nREPLICA STATE  RUNNING WAITING    KV  HITS  "
                      "PROMPT/S  OUTPUT/S  BUSY PREEMPTED ACCEPT\n";
  for (const auto& [replica, metrics] : now.replicas) {
    const auto earlier = before.replicas.find(replica);
    table +=
        RenderRow(Concat(replica),
                  earlier == before.replicas.end() ? metrics : earlier->second,
                  metrics, seconds, 1);
  }
  if (now.replicas.size() > 1) {
    table += RenderRow("all", before.Total(), now.Total(), seconds,
                       static_cast<int>(now.replicas.size()));
  }
  return table;
}

absl::Status RunTop(const TopFlags& flags) {
  using Clock = std::chrono::steady_clock;
  const bool live = flags.iterations == 0;
  const char* clear = live && isatty(STDOUT_FILENO) != 0 ? "\033[H\033[J" : "";
  QUIRE_ASSIGN_OR_RETURN(MetricsSnapshot before, ScrapeServer(flags.url));
  Clock::time_point then = Clock::now();
  for (int64_t frame = 0; live || frame < flags.iterations; ++frame) {
    std::this_thread::sleep_for(std::chrono::duration<double>(flags.interval));
    absl::StatusOr<MetricsSnapshot> now = ScrapeServer(flags.url);
    if (now.ok()) {
      const std::chrono::duration<double> elapsed = Clock::now() - then;
      absl::PrintF("%s%s\n", clear, RenderTop(before, *now, elapsed.count()));
      before = *std::move(now);
      then = Clock::now();
    } else if (live) {
      absl::PrintF("%s%s\n", clear, now.status().message());
    } else {
      return now.status();
    }
    std::fflush(stdout);
  }
  return absl::OkStatus();
}

}  // namespace quire
