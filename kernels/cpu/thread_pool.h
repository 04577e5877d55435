#ifndef QUIRE_KERNELS_CPU_THREAD_POOL_H_
#define QUIRE_KERNELS_CPU_THREAD_POOL_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace quire::cpu {

// Runs loops that last microseconds. Each thread starts on its own contiguous
// share of the tasks and then steals. A loop waits only for threads that have
// joined it, so threads that the system has no core for do not hold it up.
class ThreadPool {
 public:
  using Task = absl::FunctionRef<void(int task, int thread)>;

  // `num_threads` counts the caller's.
  explicit ThreadPool(int num_threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Runs tasks [0, count) and returns when all have ended. `thread` is below
  // size(), and indexes scratch memory. One caller at a time, and no nesting.
  void Run(int count, Task task);
  // Calls `row` for [0, count), in tasks large enough to be worth a thread.
  void ForEachRow(int count, int64_t elements_per_row,
                  absl::FunctionRef<void(int row)> row);

 private:
  struct alignas(64) Share {
    std::atomic<int> next = 0;
    int end = 0;
  };

  // Spins for a short while, then sleeps.
  class Waiters {
   public:
    void WaitUntil(absl::FunctionRef<bool()> ready);
    // Call after making `ready` true.
    void Wake();

   private:
    std::mutex mutex_;
    std::condition_variable changed_;
    std::atomic<int> sleepers_ = 0;
  };

  void Serve(int thread);
  bool TryJoin();
  void Drain(int thread);

  std::vector<Share> shares_;
  const Task* task_ = nullptr;
  std::atomic<uint64_t> loop_number_ = 0;
  // Bit 0 says that the loop may be joined. The rest count who has joined.
  std::atomic<uint32_t> gate_ = 0;
  std::atomic<bool> stopping_ = false;
  Waiters idle_;
  Waiters caller_;
  std::vector<std::thread> threads_;
};

}  // namespace quire::cpu

#endif  // QUIRE_KERNELS_CPU_THREAD_POOL_H_
