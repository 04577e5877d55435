#include "coordinator/api/task_pool.h"

#include <algorithm>
#include <utility>

namespace quire {

int ThreadsForCores(int cores_each, int least, int most) {
  const int cores = static_cast<int>(std::thread::hardware_concurrency());
  return std::clamp(cores / cores_each, least, most);
}

TaskPool::TaskPool(int num_threads) {
  threads_.reserve(num_threads);
  for (int i = 0; i < num_threads; ++i) {
    threads_.emplace_back([this] { Work(); });
  }
}

TaskPool::~TaskPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void TaskPool::Run(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  changed_.notify_one();
}

void TaskPool::Work() {
  while (true) {
    std::function<void()> task;
    {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
      if (tasks_.empty()) return;
      task = std::move(tasks_.front());
      tasks_.pop_front();
    }
    task();
  }
}

absl::Status RequestPool::Run(size_t request_bytes,
                              std::function<void()> task) {
  constexpr size_t kSmallBytes = size_t{64} << 10;
  constexpr size_t kMaxBacklogBytes = size_t{1} << 30;
  if (request_bytes <= kSmallBytes) {
    small_.Run(std::move(task));
    return absl::OkStatus();
  }
  if (large_backlog_bytes_ >= kMaxBacklogBytes) {
    return absl::ResourceExhaustedError(
        "too many large requests are waiting to be tokenized");
  }
  large_backlog_bytes_ += request_bytes;
  large_.Run([this, request_bytes, task = std::move(task)] {
    task();
    large_backlog_bytes_ -= request_bytes;
  });
  return absl::OkStatus();
}

}  // namespace quire
