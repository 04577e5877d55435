// `quire top`: a live view of a server's /metrics.

#ifndef QUIRE_COORDINATOR_CLI_CLIENT_TOP_H_
#define QUIRE_COORDINATOR_CLI_CLIENT_TOP_H_

#include <string>

#include "absl/status/status.h"
#include "coordinator/cli/client/server_metrics.h"
#include "coordinator/cli/flags.h"

namespace quire {

// A table of the replicas, with rates over the `seconds` between snapshots.
std::string RenderTop(const MetricsSnapshot& before, const MetricsSnapshot& now,
                      double seconds);

absl::Status RunTop(const TopFlags& flags);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_CLI_CLIENT_TOP_H_
