#ifndef QUIRE_WORKER_RUNTIME_UPLOADS_H_
#define QUIRE_WORKER_RUNTIME_UPLOADS_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/device.h"

namespace quire {

// Gathers a step's writes to device memory, and queues them as one copy.
class Uploads {
 public:
  // Writes must not overlap.
  template <typename T>
  void Add(T* destination, const std::vector<T>& values) {
    AddBytes(destination, std::as_bytes(std::span(values)));
  }
  template <typename T>
  void Add(T* destination, const T& value) {
    AddBytes(destination, std::as_bytes(std::span(&value, 1)));
  }

  void Clear();
  // The device reads this object's staging memory until the copy has ended, so
  // each step in flight needs an object of its own.
  absl::Status Queue(Device& device);

 private:
  void AddBytes(void* destination, std::span<const std::byte> bytes);

  std::vector<CopyRange> ranges_;  // Their sources are set by Queue.
  std::vector<std::byte> payload_;
  Buffer staging_;
  size_t capacity_ = 0;
};

}  // namespace quire

#endif  // QUIRE_WORKER_RUNTIME_UPLOADS_H_
