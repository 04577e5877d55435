#ifndef QUIRE_COORDINATOR_CLI_BENCH_BENCH_H_
#define QUIRE_COORDINATOR_CLI_BENCH_BENCH_H_

#include "absl/status/status.h"
#include "coordinator/cli/flags.h"

namespace quire {

// Reports each workload on stdout. Fails if any request did.
absl::Status RunBench(const BenchFlags& flags);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_CLI_BENCH_BENCH_H_
