#include "tests/kernels/support/device_data.h"

#include <cstddef>
#include <cstdio>
#include <cstdlib>

#include "common/dtype.h"
#include "common/integer_math.h"
#include "kernels/sampling_math.h"

namespace quire {

void OrDie(const absl::Status& status) {
  if (status.ok()) return;
  std::fflush(stdout);
  std::fprintf(stderr, "%s\n", status.ToString().c_str());
  std::abort();
}

DeviceMatrix PoisonedMatrix(Device& device, DType dtype, int rows, int cols,
                            int64_t stride) {
  if (stride == 0) stride = RoundUp<int64_t>(cols, 16 / SizeOf(dtype));
  const std::vector<uint8_t> poison(rows * stride * SizeOf(dtype), 0xFF);
  const Buffer buffer = OrDie(device.Allocate(poison.size()));
  if (!poison.empty()) {
    OrDie(device.Write(buffer.get(), poison.data(), poison.size()));
  }
  return {{buffer.get(), dtype, rows, cols, stride}, buffer};
}

DeviceMatrix UploadMatrix(Device& device, DType dtype, int rows, int cols,
                          const std::vector<float>& values, int64_t stride) {
  DeviceMatrix matrix = PoisonedMatrix(device, dtype, rows, cols, stride);
  WriteMatrix(device, matrix, values);
  return matrix;
}

void WriteMatrix(Device& device, const Matrix& matrix,
                 const std::vector<float>& values) {
  if (static_cast<int64_t>(values.size()) !=
      int64_t{matrix.rows} * matrix.cols) {
    OrDie(absl::InvalidArgumentError("the values do not fill the matrix"));
  }
  if (values.empty()) return;
  const WeightCopy copy{matrix, values.data(), DType::kFloat32, matrix.cols};
  OrDie(device.Load({&copy, 1}));
}

std::vector<float> ReadMatrix(Device& device, const Matrix& matrix) {
  std::vector<float> values(int64_t{matrix.rows} * matrix.cols);
  if (values.empty()) return values;
  const int64_t size = SizeOf(matrix.dtype);
  std::vector<std::byte> raw(((matrix.rows - 1) * matrix.stride + matrix.cols) *
                             size);
  OrDie(device.Read(raw.data(), matrix.data, raw.size()));
  for (int64_t row = 0; row < matrix.rows; ++row) {
    ConvertFloats(&raw[row * matrix.stride * size], matrix.dtype,
                  &values[row * matrix.cols], DType::kFloat32, matrix.cols);
  }
  return values;
}

std::vector<float> RandomValues(int64_t count, uint64_t seed, float scale) {
  const uint64_t key = RandomBits(seed, 0);
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) {
    const float unit = static_cast<float>(RandomBits(key, i) >> 40) * 0x1p-23F;
    values[i] = BFloat16ToFloat(FloatToBFloat16((unit - 1) * scale));
  }
  return values;
}

DeviceMatrix RandomMatrix(Device& device, DType dtype, int rows, int cols,
                          uint64_t seed, float scale, int64_t stride) {
  return UploadMatrix(device, dtype, rows, cols,
                      RandomValues(int64_t{rows} * cols, seed, scale), stride);
}

}  // namespace quire
