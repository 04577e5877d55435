#ifndef QUIRE_COORDINATOR_CLI_VLLM_FLAGS_H_
#define QUIRE_COORDINATOR_CLI_VLLM_FLAGS_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "coordinator/cli/arguments.h"

namespace quire {

// Removes the flags of `vllm serve` that mean nothing here, with a notice for
// each. Fails on one that asks for a feature that Quire lacks.
absl::Status RemoveVllmFlags(std::vector<Argument>& arguments,
                             std::vector<std::string>& notices);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_CLI_VLLM_FLAGS_H_
