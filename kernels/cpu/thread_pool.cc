#include "kernels/cpu/thread_pool.h"

#include <algorithm>
#include <chrono>

#include "common/integer_math.h"
#include "hwy/cache_control.h"

namespace quire::cpu {
namespace {

constexpr uint32_t kOpen = 1;
constexpr uint32_t kOneThread = 2;

// Long enough to span the gaps between the ops of a step. The second part
// yields, in case another rank needs this core.
constexpr std::chrono::microseconds kSpinTime(20);
constexpr std::chrono::microseconds kYieldTime(300);

constexpr int64_t kMinTaskElements = 8192;

}  // namespace

void ThreadPool::Waiters::WaitUntil(absl::FunctionRef<bool()> ready) {
  const auto start = std::chrono::steady_clock::now();
  while (!ready()) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited < kSpinTime) {
      hwy::Pause();
    } else if (waited < kYieldTime) {
      std::this_thread::yield();
    } else {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      changed_.wait(lock, ready);
      --sleepers_;
    }
  }
}

void ThreadPool::Waiters::Wake() {
  if (sleepers_ == 0) return;
  {
    // A sleeper holds the lock from its last check until it waits.
    const std::scoped_lock lock(mutex_);
  }
  changed_.notify_all();
}

ThreadPool::ThreadPool(int num_threads) : shares_(std::max(num_threads, 1)) {
  for (int thread = 1; thread < size(); ++thread) {
    threads_.emplace_back(&ThreadPool::Serve, this, thread);
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  idle_.Wake();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::Run(int count, Task task) {
  if (count <= 1 || size() == 1) {
    for (int i = 0; i < count; ++i) task(i, 0);
    return;
  }
  for (int thread = 0; thread < size(); ++thread) {
    shares_[thread].next.store(CeilDiv(int64_t{count} * thread, size()),
                               std::memory_order_relaxed);
    shares_[thread].end = CeilDiv(int64_t{count} * (thread + 1), size());
  }
  task_ = &task;
  gate_ = kOpen;
  ++loop_number_;
  idle_.Wake();
  Drain(0);
  gate_ -= kOpen;
  caller_.WaitUntil([&] { return gate_ == 0; });
}

void ThreadPool::ForEachRow(int count, int64_t elements_per_row,
                            absl::FunctionRef<void(int)> row) {
  const int per_task =
      CeilDiv(kMinTaskElements, std::max<int64_t>(elements_per_row, 1));
  Run(CeilDiv(count, per_task), [&](int task, int /*thread*/) {
    const int end = std::min(count, (task + 1) * per_task);
    for (int i = task * per_task; i < end; ++i) row(i);
  });
}

void ThreadPool::Serve(int thread) {
  uint64_t seen = 0;
  while (true) {
    idle_.WaitUntil([&] { return loop_number_ != seen || stopping_; });
    if (stopping_) return;
    seen = loop_number_;
    if (!TryJoin()) continue;
    Drain(thread);
    if (gate_.fetch_sub(kOneThread) == kOneThread) caller_.Wake();
  }
}

bool ThreadPool::TryJoin() {
  uint32_t gate = gate_;
  while ((gate & kOpen) != 0) {
    if (gate_.compare_exchange_weak(gate, gate + kOneThread)) return true;
  }
  return false;
}

void ThreadPool::Drain(int thread) {
  for (int i = 0; i < size(); ++i) {
    Share& share = shares_[(thread + i) % size()];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      const int task = share.next.fetch_add(1, std::memory_order_relaxed);
      if (task < share.end) (*task_)(task, thread);
    }
  }
}

}  // namespace quire::cpu
