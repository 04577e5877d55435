#include "coordinator/cluster/worker_process.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <string_view>
#include <system_error>

#include "common/status.h"

namespace quire {
namespace {

constexpr int kCannotExecute = 127;

absl::Status LastError(std::string_view action) {
  return absl::FailedPreconditionError(
      Concat("cannot ", action, ": ", std::generic_category().message(errno)));
}

// The parent has threads, so this makes only async-signal-safe calls.
[[noreturn]] void BecomeWorker(pid_t parent, char* const* arguments,
                               char* const* environment) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(kCannotExecute);
  // Signals sent to the whole process group are for the coordinator to act on.
  std::signal(SIGINT, SIG_IGN);
  std::signal(SIGTERM, SIG_IGN);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  closefrom(STDERR_FILENO + 1);
  execve(arguments[0], arguments, environment);
  _exit(kCannotExecute);
}

std::string DescribeEnding(int status) {
  if (WIFEXITED(status)) {
    return Concat("exited with status ", WEXITSTATUS(status));
  }
  return Concat("was ended by signal ", WTERMSIG(status), " (",
                strsignal(WTERMSIG(status)), ")");
}

}  // namespace

absl::StatusOr<std::unique_ptr<WorkerProcess>> WorkerProcess::Spawn(
    std::vector<std::string> command, std::string variable) {
  if (access(command[0].c_str(), X_OK) != 0) {
    return LastError(Concat("run ", command[0]));
  }
  std::vector<char*> arguments(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();

  const std::string name = variable.substr(0, variable.find('=') + 1);
  std::vector<char*> environment = {variable.data()};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with(name)) {
      environment.push_back(*entry);
    }
  }
  environment.push_back(nullptr);

  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return LastError("start a worker");
  if (pid == 0) BecomeWorker(parent, arguments.data(), environment.data());
  return std::make_unique<WorkerProcess>(pid);
}

ProcessState WorkerProcess::Poll() {
  while (state_ != ProcessState::kEnded) {
    int status = 0;
    const pid_t changed =
        waitpid(pid_, &status, WNOHANG | WUNTRACED | WCONTINUED);
    if (changed == 0) break;
    if (changed > 0 && WIFSTOPPED(status)) {
      state_ = ProcessState::kStopped;
    } else if (changed > 0 && WIFCONTINUED(status)) {
      state_ = ProcessState::kRunning;
    } else {
      // With SIGCHLD ignored, the kernel reaps the child and waitpid fails.
      ending_ = changed > 0 ? DescribeEnding(status) : "ended";
      state_ = ProcessState::kEnded;
    }
  }
  return state_;
}

void WorkerProcess::Kill() {
  if (Poll() != ProcessState::kEnded) kill(pid_, SIGKILL);
}

}  // namespace quire
