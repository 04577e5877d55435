// Fixtures for tests that need a GPU. Their programs link quire_cuda_device.

#ifndef QUIRE_TESTS_KERNELS_SUPPORT_CUDA_TEST_H_
#define QUIRE_TESTS_KERNELS_SUPPORT_CUDA_TEST_H_

#include <gtest/gtest.h>

#include <memory>
#include <string>

#include "kernels/cuda/device/cuda_device.h"
#include "tests/kernels/support/device_data.h"

#define QUIRE_SKIP_WITHOUT_GPU() \
  if (::quire::cuda::CountDevices() == 0) GTEST_SKIP() << "There is no GPU."

// Runs the TEST_Ps of a CudaPathTest as Paths/SUITE.NAME/{Fast,Portable}.
#define QUIRE_TEST_CUDA_PATHS(suite)                        \
  INSTANTIATE_TEST_SUITE_P(Paths, suite, ::testing::Bool(), \
                           ::quire::CudaPathTest::PathName)

namespace quire {

// Skips the test where there is no GPU, and fails it if the device has failed.
class CudaTest : public ::testing::Test {
 protected:
  virtual cuda::DeviceOptions device_options() const { return {}; }
  cuda::CudaDevice& gpu() const { return *gpu_; }

  void SetUp() override {
    QUIRE_SKIP_WITHOUT_GPU();
    gpu_ = OrDie(cuda::CudaDevice::Create(0, device_options()));
  }
  void TearDown() override {
    if (gpu_ != nullptr) {
      EXPECT_EQ(gpu_->Synchronize(), absl::OkStatus());
    }
  }

 private:
  std::unique_ptr<cuda::CudaDevice> gpu_;
};

// The parameter says whether the fast paths are on.
class CudaPathTest : public CudaTest,
                     public ::testing::WithParamInterface<bool> {
 public:
  static std::string PathName(const ::testing::TestParamInfo<bool>& info) {
    return info.param ? "Fast" : "Portable";
  }

 protected:
  cuda::DeviceOptions device_options() const override {
    return {.allow_hopper = GetParam(), .allow_overlap = GetParam()};
  }
};

}  // namespace quire

#endif  // QUIRE_TESTS_KERNELS_SUPPORT_CUDA_TEST_H_
