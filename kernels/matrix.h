#ifndef QUIRE_KERNELS_MATRIX_H_
#define QUIRE_KERNELS_MATRIX_H_

#include <cstddef>
#include <cstdint>

#include "common/dtype.h"

namespace quire {

// A view of row-major elements in device memory. Ops expect every row to start
// on a 16-byte boundary.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int rows = 0;
  int cols = 0;
  int64_t stride = 0;  // Elements from one row to the next.

  template <typename T>
  constexpr T* Row(int64_t row) const {
    return static_cast<T*>(data) + row * stride;
  }

  Matrix Rows(int first, int count) const {
    return {At(first * stride), dtype, count, cols, stride};
  }
  Matrix Cols(int first, int count) const {
    return {At(first), dtype, rows, count, stride};
  }
  Matrix Top(int count) const { return Rows(0, count); }

 private:
  void* At(int64_t element) const {
    return static_cast<std::byte*>(data) + element * SizeOf(dtype);
  }
};

}  // namespace quire

#endif  // QUIRE_KERNELS_MATRIX_H_
