#include "tests/kernels/support/compare.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <string>

#include "absl/strings/str_cat.h"

namespace quire {

::testing::AssertionResult AllClose(const std::vector<float>& actual,
                                    const std::vector<float>& expected,
                                    Tolerance tolerance, int cols) {
  if (actual.size() != expected.size()) {
    return ::testing::AssertionFailure()
           << actual.size() << " elements, expected " << expected.size();
  }
  const auto error = [&](size_t i) -> double {
    const double difference = std::abs(double{actual[i]} - expected[i]);
    return std::isnan(difference) ? HUGE_VAL : difference;
  };
  std::vector<size_t> wrong;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double allowed =
        tolerance.absolute + tolerance.relative * std::abs(expected[i]);
    const bool close = std::isfinite(error(i)) && error(i) <= allowed;
    if (actual[i] != expected[i] && !close) wrong.push_back(i);
  }
  if (wrong.empty()) return ::testing::AssertionSuccess();

  const auto describe = [&](size_t i) {
    return absl::StrCat(" [", i / cols, ", ", i % cols, "] is ", actual[i],
                        ", expected ", expected[i], ";");
  };
  size_t worst = wrong.front();
  size_t first_col = cols;
  size_t last_col = 0;
  for (const size_t i : wrong) {
    if (error(i) > error(worst)) worst = i;
    first_col = std::min(first_col, i % cols);
    last_col = std::max(last_col, i % cols);
  }
  std::string message =
      absl::StrCat(wrong.size(), " of ", actual.size(), " wrong, in rows ",
                   wrong.front() / cols, "-", wrong.back() / cols,
                   " and columns ", first_col, "-", last_col, ":");
  for (size_t i = 0; i < std::min<size_t>(wrong.size(), 4); ++i) {
    message += describe(wrong[i]);
  }
  return ::testing::AssertionFailure()
         << message << " worst" << describe(worst) << " relative error "
         << RelativeError(actual, expected);
}

double RelativeError(const std::vector<float>& actual,
                     const std::vector<float>& expected) {
  if (actual.size() != expected.size()) {
    return std::numeric_limits<double>::quiet_NaN();
  }
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double difference = double{actual[i]} - expected[i];
    error += difference * difference;
    norm += double{expected[i]} * expected[i];
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

}  // namespace quire
