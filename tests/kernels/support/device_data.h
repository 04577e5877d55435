// Moves test data to and from any device. A failure ends the program.

#ifndef QUIRE_TESTS_KERNELS_SUPPORT_DEVICE_DATA_H_
#define QUIRE_TESTS_KERNELS_SUPPORT_DEVICE_DATA_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "kernels/matrix.h"

namespace quire {

void OrDie(const absl::Status& status);

template <typename T>
T OrDie(absl::StatusOr<T> result) {
  OrDie(result.status());
  return *std::move(result);
}

// An array in device memory. Copies share it.
template <typename T>
class DeviceArray {
 public:
  DeviceArray() = default;
  // Zeroed.
  DeviceArray(Device& device, int64_t size)
      : device_(&device),
        buffer_(OrDie(device.Allocate(size * sizeof(T)))),
        size_(size) {}
  DeviceArray(Device& device, const std::vector<T>& values)
      : DeviceArray(device, values.size()) {
    Write(values);
  }

  T* data() const { return static_cast<T*>(buffer_.get()); }
  int64_t size() const { return size_; }

  void Write(const std::vector<T>& values, int64_t first = 0) const {
    if (values.empty()) return;
    OrDie(device_->Write(data() + first, values.data(),
                         values.size() * sizeof(T)));
  }
  // Waits for the queued work.
  std::vector<T> Read() const {
    std::vector<T> values(size_);
    if (size_ > 0) {
      OrDie(device_->Read(values.data(), data(), size_ * sizeof(T)));
    }
    return values;
  }

 private:
  Device* device_ = nullptr;
  Buffer buffer_;
  int64_t size_ = 0;
};

// A matrix that owns its memory. Copies share it.
struct DeviceMatrix : Matrix {
  Buffer buffer;
};

// Full of NaN, so that an element that is never written shows. With no `stride`
// the rows are as close as their alignment allows.
DeviceMatrix PoisonedMatrix(Device& device, DType dtype, int rows, int cols,
                            int64_t stride = 0);
// `values` are row-major with no gaps. The gaps on the device hold NaN.
DeviceMatrix UploadMatrix(Device& device, DType dtype, int rows, int cols,
                          const std::vector<float>& values, int64_t stride = 0);
void WriteMatrix(Device& device, const Matrix& matrix,
                 const std::vector<float>& values);
// Waits for the queued work. The result is row-major with no gaps.
std::vector<float> ReadMatrix(Device& device, const Matrix& matrix);

// Uniform in [-scale, scale), and exact in bfloat16, so that both backends get
// the same numbers.
std::vector<float> RandomValues(int64_t count, uint64_t seed, float scale = 1);
DeviceMatrix RandomMatrix(Device& device, DType dtype, int rows, int cols,
                          uint64_t seed, float scale = 1, int64_t stride = 0);

}  // namespace quire

#endif  // QUIRE_TESTS_KERNELS_SUPPORT_DEVICE_DATA_H_
