#ifndef QUIRE_KERNELS_ARENA_H_
#define QUIRE_KERNELS_ARENA_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "kernels/device.h"
#include "kernels/matrix.h"

namespace quire {

// Owns zeroed device allocations that end together. After a failure it returns
// null pointers, so check status() once before using any of them.
class Arena {
 public:
  explicit Arena(Device& device) : device_(&device) {}

  void* NewBytes(int64_t bytes);

  template <typename T>
  T* NewArray(int64_t count) {
    return static_cast<T*>(NewBytes(count * static_cast<int64_t>(sizeof(T))));
  }

  Matrix NewMatrix(int rows, int cols, DType dtype) {
    return {NewBytes(SizeOf(dtype) * rows * cols), dtype, rows, cols, cols};
  }

  Matrix NewActivations(int rows, int cols) {
    return NewMatrix(rows, cols, device_->activation_dtype());
  }

  template <typename T>
  const T* NewCopy(const std::vector<T>& values) {
    T* copy = NewArray<T>(std::ssize(values));
    if (status_.ok()) {
      status_ = device_->Write(copy, values.data(), values.size() * sizeof(T));
    }
    return copy;
  }

  const absl::Status& status() const { return status_; }

 private:
  Device* device_;
  std::vector<Buffer> buffers_;
  absl::Status status_;
};

}  // namespace quire

#endif  // QUIRE_KERNELS_ARENA_H_
