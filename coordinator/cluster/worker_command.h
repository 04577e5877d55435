// The command line of a local worker.

#ifndef QUIRE_COORDINATOR_CLUSTER_WORKER_COMMAND_H_
#define QUIRE_COORDINATOR_CLUSTER_WORKER_COMMAND_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/cluster/cluster.h"

namespace quire {

// Checks the placement of the workers, and fills in `worker_path` and
// `device_ids` where they are empty.
absl::StatusOr<ClusterOptions> ResolvePlacement(ClusterOptions options);

// `options` has been through ResolvePlacement. `coordinator` is HOST:PORT.
std::vector<std::string> WorkerCommand(const ClusterOptions& options,
                                       const std::string& coordinator,
                                       int group, int rank);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_CLUSTER_WORKER_COMMAND_H_
