#include "coordinator/cli/client/server_metrics.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/hub/http_client.h"
#include "common/status.h"

namespace quire {
namespace {

// Consumes `a="x",b="y"}` from the front of `text`.
std::map<std::string, std::string> ConsumeLabels(std::string_view& text) {
  std::map<std::string, std::string> labels;
  while (!text.empty() && text.front() != '}') {
    const size_t equals = text.find("=\"");
    if (equals == std::string_view::npos) break;
    std::string& value = labels[std::string(text.substr(0, equals))];
    size_t i = equals + 2;
    for (; i < text.size() && text[i] != '"'; ++i) {
      if (text[i] == '\\' && i + 1 < text.size()) ++i;
      if (!absl::ascii_iscntrl(text[i])) value += text[i];
    }
    text.remove_prefix(
        std::min(text.find_first_not_of(", ", i + 1), text.size()));
  }
  if (!text.empty()) text.remove_prefix(1);
  return labels;
}

}  // namespace

ReplicaMetrics MetricsSnapshot::Total() const {
  ReplicaMetrics total;
  for (const auto& [replica, metrics] : replicas) {
    for (const auto& [name, value] : metrics) total[name] += value;
  }
  return total;
}

MetricsSnapshot ParseMetrics(std::string_view text) {
  MetricsSnapshot snapshot;
  for (const absl::string_view line : absl::StrSplit(ToAbsl(text), '\n')) {
    const size_t brace = line.find('{');
    if (brace == absl::string_view::npos || line.front() == '#') continue;
    std::string_view rest = ToStd(line.substr(brace + 1));
    auto labels = ConsumeLabels(rest);
    const std::vector<absl::string_view> words =
        absl::StrSplit(ToAbsl(rest), ' ', absl::SkipEmpty());
    int replica = 0;
    double value = 0;
    if (words.empty() || !absl::SimpleAtod(words[0], &value) ||
        !absl::SimpleAtoi(labels["engine"], &replica))
      continue;
    snapshot.replicas[replica][std::string(line.substr(0, brace))] += value;
    if (snapshot.model.empty()) snapshot.model = labels["model_name"];
  }
  return snapshot;
}

absl::StatusOr<MetricsSnapshot> ScrapeServer(std::string_view url) {
  const std::string route = ServerRoot(url) + "/metrics";
  HttpClient http({.stall_seconds = 30, .use_proxy = false});
  std::string body;
  QUIRE_ASSIGN_OR_RETURN(const int status, http.Get(route, body));
  MetricsSnapshot snapshot = ParseMetrics(body);
  if (snapshot.replicas.empty()) {
    return absl::UnavailableError(
        Concat(route, " answered ", status, " and reports no replica"));
  }
  return snapshot;
}

std::string ServerRoot(std::string_view url) {
  return std::string(
      absl::StripSuffix(absl::StripSuffix(ToAbsl(url), "/"), "/v1"));
}

double MetricValue(const ReplicaMetrics& metrics, std::string_view name,
                   double fallback) {
  const auto found = metrics.find(name);
  return found == metrics.end() ? fallback : found->second;
}

double CounterGrowth(const ReplicaMetrics& before, const ReplicaMetrics& now,
                     std::string_view name) {
  // A counter that fell belongs to a server that has restarted.
  return std::max(0.0, MetricValue(now, name) - MetricValue(before, name));
}

std::optional<DraftAcceptance> AcceptanceBetween(const ReplicaMetrics& before,
                                                 const ReplicaMetrics& now) {
  const double rounds =
      CounterGrowth(before, now, "vllm:spec_decode_num_drafts_total");
  const double drafted =
      CounterGrowth(before, now, "vllm:spec_decode_num_draft_tokens_total");
  const double accepted =
      CounterGrowth(before, now, "vllm:spec_decode_num_accepted_tokens_total");
  if (rounds == 0 || drafted == 0) return std::nullopt;
  return DraftAcceptance{.rate = accepted / drafted,
                         .tokens_per_round = 1 + accepted / rounds};
}

}  // namespace quire
