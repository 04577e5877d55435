#include "coordinator/cluster/worker_command.h"

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <numeric>
#include <system_error>

#include "common/status.h"

namespace quire {
namespace {

constexpr int64_t kMaxWorkers = 1024;

}  // namespace

absl::StatusOr<ClusterOptions> ResolvePlacement(ClusterOptions options) {
  const int64_t groups = options.data_parallel_size;
  const int64_t ranks = options.worker.tensor_parallel_size;
  if (groups < 1 || ranks < 1 || groups * ranks > kMaxWorkers) {
    return InvalidArgument(
        "--data-parallel-size and --tensor-parallel-size must be positive, "
        "with a product of at most ",
        kMaxWorkers);
  }
  if (options.device == DeviceKind::kAuto) {
    return InvalidArgument("the workers' device must be cpu or cuda");
  }
  if (options.device_ids.empty()) {
    options.device_ids.resize(groups * ranks);
    std::iota(options.device_ids.begin(), options.device_ids.end(), 0);
  }
  if (std::ssize(options.device_ids) != groups * ranks) {
    return InvalidArgument("--device-ids must have one id for each of the ",
                           groups * ranks, " workers, but has ",
                           options.device_ids.size());
  }
  if (options.worker_path.empty()) {
    std::error_code error;
    const std::filesystem::path self =
        std::filesystem::read_symlink("/proc/self/exe", error);
    if (error) {
      return absl::FailedPreconditionError(Concat(
          "cannot find quire-worker: /proc/self/exe: ", error.message()));
    }
    options.worker_path = self.parent_path() / "quire-worker";
  }
  return options;
}

std::vector<std::string> WorkerCommand(const ClusterOptions& options,
                                       const std::string& coordinator,
                                       int group, int rank) {
  std::vector<std::string> command = {options.worker_path};
  const auto add = [&command](const char* flag, const auto& value) {
    command.emplace_back(flag);
    command.push_back(Concat(value));
  };
  add("--coordinator", coordinator);
  add("--group", group);
  add("--rank", rank);
  const std::vector<int32_t>& ids = options.device_ids;
  if (options.device == DeviceKind::kCuda) {
    const int32_t id =
        ids[(group * options.worker.tensor_parallel_size) + rank];
    add("--device", "cuda");
    add("--device-id", id);
    add("--device-sharers", std::ranges::count(ids, id));
  } else {
    add("--device", "cpu");
    add("--device-sharers", ids.size());
  }
  if (options.threads > 0) add("--threads", options.threads);
  return command;
}

}  // namespace quire
