#ifndef QUIRE_TESTS_KERNELS_CPU_CPU_TEST_H_
#define QUIRE_TESTS_KERNELS_CPU_CPU_TEST_H_

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "hwy/targets.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/device_data.h"

// Runs the TEST_Ps of a CpuTest once for each instruction set of this machine.
#define QUIRE_TEST_INSTRUCTION_SETS(suite)                                   \
  INSTANTIATE_TEST_SUITE_P(Cpu, suite,                                       \
                           ::testing::ValuesIn(::quire::CpuTest::Targets()), \
                           ::quire::CpuTest::TargetName)

namespace quire {

class CpuTest : public ::testing::TestWithParam<int64_t> {
 public:
  static std::vector<int64_t> Targets() {
    std::vector<int64_t> targets = {HWY_EMU128};
    for (const int64_t target : {HWY_AVX3, HWY_AVX2, HWY_NEON}) {
      if ((hwy::SupportedTargets() & target) != 0) targets.push_back(target);
    }
    return targets;
  }
  static std::string TargetName(const ::testing::TestParamInfo<int64_t>& info) {
    return std::to_string(info.index) + "_" + hwy::TargetName(info.param);
  }

 protected:
  CpuTest() { hwy::SetSupportedTargetsForTest(GetParam()); }
  ~CpuTest() override { hwy::SetSupportedTargetsForTest(0); }

  Backend& threaded() const { return *threaded_; }
  Backend& serial() const { return *serial_; }
  Device& device() const { return threaded_->device(); }

  // Rows are further apart than they are long, and the gaps hold NaN.
  DeviceMatrix Random(int rows, int cols, DType dtype = DType::kFloat32,
                      float scale = 1) {
    DeviceMatrix matrix = Poisoned(rows, cols, dtype);
    device().FillRandom(matrix, scale, ++seed_);
    return matrix;
  }
  DeviceMatrix Poisoned(int rows, int cols,
                        DType dtype = DType::kFloat32) const {
    return PoisonedMatrix(device(), dtype, rows, cols, cols / 8 * 8 + 16);
  }
  std::vector<float> Read(const Matrix& matrix) const {
    return ReadMatrix(device(), matrix);
  }

 private:
  std::unique_ptr<Backend> threaded_ = CreateCpuBackend(3);
  std::unique_ptr<Backend> serial_ = CreateCpuBackend(1);
  uint64_t seed_ = 0;
};

}  // namespace quire

#endif  // QUIRE_TESTS_KERNELS_CPU_CPU_TEST_H_
