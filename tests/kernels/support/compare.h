#ifndef QUIRE_TESTS_KERNELS_SUPPORT_COMPARE_H_
#define QUIRE_TESTS_KERNELS_SUPPORT_COMPARE_H_

#include <gtest/gtest.h>

#include <vector>

namespace quire {

// Allows |actual - expected| <= absolute + relative * |expected|.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

// One rounding to bfloat16 changes a value by at most this share of it.
inline constexpr double kBFloat16Rounding = 0x1p-8;

// NaN is close to nothing. A failure gives the number of wrong elements, the
// rows and columns that they span, the first few and the worst.
::testing::AssertionResult AllClose(const std::vector<float>& actual,
                                    const std::vector<float>& expected,
                                    Tolerance tolerance, int cols = 1);

// |actual - expected| / |expected|, in the Euclidean norm.
double RelativeError(const std::vector<float>& actual,
                     const std::vector<float>& expected);

}  // namespace quire

#endif  // QUIRE_TESTS_KERNELS_SUPPORT_COMPARE_H_
