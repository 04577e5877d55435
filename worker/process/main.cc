// quire-worker: one rank of a tensor-parallel group. `quire serve` starts it.

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

#include "CLI/CLI.hpp"
#include "common/status.h"
#include "glog/logging.h"
#include "worker/process/coordinator_link.h"
#include "worker/process/platform.h"
#include "worker/process/worker.h"

namespace quire {
namespace {

struct Arguments {
  std::string coordinator;
  std::string device = "cpu";
  int group = 0;
  Placement placement;
};

std::atomic<bool> failed = false;

// Exits without unwinding: the main thread may be stuck in a collective, and no
// orphan may keep a GPU.
[[noreturn]] void ExitOnClose(const absl::Status& status) {
  if (absl::IsPermissionDenied(status) || absl::IsUnauthenticated(status) ||
      absl::IsFailedPrecondition(status) || absl::IsInvalidArgument(status)) {
    LOG(ERROR) << "The coordinator refused this worker: " << status.message();
  }
  std::_Exit(failed || !status.ok() ? EXIT_FAILURE : EXIT_SUCCESS);
}

absl::Status Serve(CoordinatorLink& link, const Placement& placement,
                   bool on_gpu) {
  // Never destroyed: the process ends, and a lost device could block that.
  static Platform* platform = nullptr;
  if (on_gpu) {
    QUIRE_ASSIGN_OR_RETURN(auto created, CreateGpuPlatform(placement));
    platform = created.release();
  } else {
    platform = CreateCpuPlatform(placement).release();
  }
  return RunWorker(link, *platform, placement.rank);
}

int Run(const Arguments& arguments) {
  const Placement& placement = arguments.placement;
  const bool on_gpu = arguments.device == "cuda";
  if (on_gpu) PrepareGpuEnvironment(placement);

  // The coordinator drains on these, and needs its workers until it has.
  for (const int signal : {SIGINT, SIGTERM, SIGPIPE}) {
    std::signal(signal, SIG_IGN);
  }
  const char* token = std::getenv("QUIRE_CLUSTER_TOKEN");
  const auto link =
      CoordinatorLink::Dial(arguments.coordinator,
                            {.group = arguments.group,
                             .rank = placement.rank,
                             .token = token == nullptr ? "" : token},
                            ExitOnClose);
  const absl::Status status = Serve(*link, placement, on_gpu);
  failed = true;
  link->SendFailure(status);
  link->Close();
  // The process normally ends first, when the coordinator closes the stream.
  std::this_thread::sleep_for(std::chrono::seconds(5));
  LOG(ERROR) << status.message();
  std::_Exit(EXIT_FAILURE);
}

}  // namespace
}  // namespace quire

int main(int argc, char** argv) {
  quire::Arguments arguments;
  quire::Placement& placement = arguments.placement;
  bool list_devices = false;
  CLI::App app("One rank of a Quire cluster. `quire serve` starts it.");
  CLI::Option* list =
      app.add_flag("--list-devices", list_devices, "Print the usable GPUs");
  app.add_option("--coordinator", arguments.coordinator, "HOST:PORT")
      ->excludes(list);
  app.add_option("--group", arguments.group, "The tensor-parallel group");
  app.add_option("--rank", placement.rank, "The rank within the group");
  app.add_option("--device", arguments.device)
      ->check(CLI::IsMember({"cpu", "cuda"}));
  app.add_option("--device-id", placement.device_id, "Which GPU");
  app.add_option("--device-sharers", placement.sharers, "Workers on the device")
      ->check(CLI::PositiveNumber);
  app.add_option("--threads", placement.threads, "CPU threads; 0 for a share");
  CLI11_PARSE(app, argc, argv);

  if (list_devices) {
    for (const std::string& name : quire::ListGpus()) std::puts(name.c_str());
    return EXIT_SUCCESS;
  }
  if (arguments.coordinator.empty())
    return app.exit(CLI::RequiredError("--coordinator"));
  FLAGS_logtostderr = true;
  google::InitGoogleLogging(argv[0]);
  return quire::Run(arguments);
}
