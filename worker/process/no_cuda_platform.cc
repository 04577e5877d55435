#include "worker/process/platform.h"

namespace quire {

std::vector<std::string> ListGpus() { return {}; }

absl::StatusOr<std::unique_ptr<Platform>> CreateGpuPlatform(
    const Placement& /*placement*/) {
  return absl::FailedPreconditionError(
      "this build has no CUDA backend; install the CUDA Toolkit and build "
      "again, or use --device cpu");
}

void PrepareGpuEnvironment(const Placement& /*placement*/) {}

}  // namespace quire
