// Reads a server's /metrics.

#ifndef QUIRE_COORDINATOR_CLI_CLIENT_SERVER_METRICS_H_
#define QUIRE_COORDINATOR_CLI_CLIENT_SERVER_METRICS_H_

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace quire {

// Values by metric name. Series that differ in other labels are added up.
using ReplicaMetrics = std::map<std::string, double, std::less<>>;

struct MetricsSnapshot {
  ReplicaMetrics Total() const;

  std::string model;
  std::map<int, ReplicaMetrics> replicas;  // By the label `engine`.
};

// Reads Prometheus's text format, skipping what it does not understand.
MetricsSnapshot ParseMetrics(std::string_view text);

// Fails unless the server reports a replica.
absl::StatusOr<MetricsSnapshot> ScrapeServer(std::string_view url);

// A server's URL without a final "/" or "/v1".
std::string ServerRoot(std::string_view url);

double MetricValue(const ReplicaMetrics& metrics, std::string_view name,
                   double fallback = 0);
double CounterGrowth(const ReplicaMetrics& before, const ReplicaMetrics& now,
                     std::string_view name);

struct DraftAcceptance {
  double rate = 0;              // Of draft tokens, from 0 to 1.
  double tokens_per_round = 0;  // The accepted drafts and one more.
};

// Nothing if there was no draft between the two readings.
std::optional<DraftAcceptance> AcceptanceBetween(const ReplicaMetrics& before,
                                                 const ReplicaMetrics& now);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_CLI_CLIENT_SERVER_METRICS_H_
