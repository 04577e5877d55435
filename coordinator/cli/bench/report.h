#ifndef QUIRE_COORDINATOR_CLI_BENCH_REPORT_H_
#define QUIRE_COORDINATOR_CLI_BENCH_REPORT_H_

#include <span>
#include <string>

#include "coordinator/cli/bench/load.h"

namespace quire {

// Interpolates linearly between ranks, as NumPy does. `sorted` is not empty.
double Percentile(std::span<const float> sorted, double percent);

// A table, or one line of JSON. Ends with a line break.
std::string FormatReport(const Workload& workload, Measurements measurements,
                         bool json);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_CLI_BENCH_REPORT_H_
