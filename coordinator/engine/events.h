// What the other threads of the engine hand to its output thread.

#ifndef QUIRE_COORDINATOR_ENGINE_EVENTS_H_
#define QUIRE_COORDINATOR_ENGINE_EVENTS_H_

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "coordinator/engine/engine.h"
#include "coordinator/engine/generation.h"
#include "coordinator/scheduler/sequence.h"

namespace quire {

// A request was accepted. Precedes every other event about it.
struct Accepted {
  std::unique_ptr<Generation> generation;
};

// These sequences went into a plan for the first time.
struct Started {
  int replica = 0;
  Time time;
  std::vector<SequenceId> sequences;
};

struct Stepped {
  int replica = 0;
  Time time;
  int32_t num_tokens = 0;
  double device_seconds = 0;
  std::vector<SequenceUpdate> updates;
};

// A request must end early: aborted if `status` is OK, or else with that error.
struct Interrupted {
  RequestHandle handle = 0;
  absl::Status status;
};

using Event = std::variant<Accepted, Started, Stepped, Interrupted>;

// Many threads push, and one takes.
class EventQueue {
 public:
  void Push(Event event) {
    {
      const std::scoped_lock lock(mutex_);
      events_.push_back(std::move(event));
    }
    changed_.notify_one();
  }

  // Waits for events. Returns none only after Close.
  std::vector<Event> TakeAll() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closed_ || !events_.empty(); });
    return std::exchange(events_, {});
  }

  void Close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }

 private:
  std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  std::vector<Event> events_;
  bool closed_ = false;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_ENGINE_EVENTS_H_
