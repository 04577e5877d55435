// Threads for the work that must not hold up an event loop.

#ifndef QUIRE_COORDINATOR_API_TASK_POOL_H_
#define QUIRE_COORDINATOR_API_TASK_POOL_H_

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/status/status.h"

namespace quire {

// One thread for every `cores_each` cores, but from `least` to `most`.
int ThreadsForCores(int cores_each, int least, int most);

// Starts tasks in order of arrival. Destruction runs the ones that are left.
class TaskPool {
 public:
  explicit TaskPool(int num_threads);
  ~TaskPool();

  // Any thread may call.
  void Run(std::function<void()> task);

 private:
  void Work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;  // Guarded by mutex_.
  bool stopping_ = false;                    // Guarded by mutex_.
  std::vector<std::thread> threads_;
};

// Parses, renders and tokenizes requests. Large ones have threads of their own,
// so that a short prompt never waits behind a book.
class RequestPool {
 public:
  // RESOURCE_EXHAUSTED, and `task` never runs, if too many bytes are waiting.
  absl::Status Run(size_t request_bytes, std::function<void()> task);

 private:
  std::atomic<size_t> large_backlog_bytes_ = 0;
  TaskPool small_{ThreadsForCores(4, 2, 8)};
  TaskPool large_{ThreadsForCores(4, 1, 8)};
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_TASK_POOL_H_
