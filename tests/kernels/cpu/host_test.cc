// The device, its threads and the limits of the machine.

#include <gtest/gtest.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <latch>
#include <thread>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/host_limits.h"
#include "kernels/cpu/thread_pool.h"
#include "tests/kernels/support/device_data.h"

namespace quire::cpu {
namespace {

TEST(ThreadPoolTest, RunsEachTaskOnceWithMoreThreadsThanCores) {
  ThreadPool pool(AvailableCores() + 3);
  std::vector<std::atomic<bool>> busy(pool.size());
  for (int loop = 0; loop < 3000; ++loop) {
    std::vector<int> runs(loop % 41);
    pool.Run(runs.size(), [&](int task, int thread) {
      EXPECT_FALSE(busy[thread].exchange(true));
      ++runs[task];
      busy[thread] = false;
    });
    ASSERT_EQ(runs, std::vector<int>(runs.size(), 1));
  }
}

TEST(ThreadPoolTest, EveryThreadWakesForALoopThatNeedsIt) {
  ThreadPool pool(4);
  for (int loop = 0; loop < 20; ++loop) {
    // Varies whether the threads are spinning or asleep.
    std::this_thread::sleep_for(std::chrono::microseconds(50 * loop));
    std::latch together(pool.size());
    std::vector<int> runs(pool.size());
    pool.Run(pool.size(), [&](int /*task*/, int thread) {
      together.arrive_and_wait();
      std::this_thread::sleep_for(
          std::chrono::microseconds(20 * loop * thread));
      ++runs[thread];
    });
    ASSERT_EQ(runs, std::vector<int>(runs.size(), 1));
  }
}

TEST(CpuDeviceTest, CountsLiveMemoryAndRefusesTooMuch) {
  const auto backend = CreateCpuBackend(1);
  Device& device = backend->device();
  Buffer buffer = OrDie(device.Allocate(1000));
  EXPECT_EQ(device.memory().allocated, 1000);
  EXPECT_GT(device.memory().free, 0);
  buffer.reset();
  EXPECT_EQ(device.memory().allocated, 0);
  EXPECT_TRUE(
      absl::IsResourceExhausted(device.Allocate(int64_t{1} << 60).status()));
}

TEST(CpuDeviceTest, LoadsAnUnalignedStridedShard) {
  const auto backend = CreateCpuBackend(2);
  Device& device = backend->device();
  // One byte, then two rows of float16: 1, 2, 3 and -1, 0.5, 4.
  const uint8_t file[] = {0, 0,    0x3C, 0,    0x40, 0,   0x42,
                          0, 0xBC, 0,    0x38, 0,    0x44};
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    const DeviceMatrix shard = PoisonedMatrix(device, dtype, 2, 2);
    const WeightCopy copy{shard, file + 3, DType::kFloat16, 3};
    OrDie(device.Load({&copy, 1}));
    EXPECT_EQ(ReadMatrix(device, shard), (std::vector<float>{2, 3, 0.5, 4}));
  }
}

class HostLimitsTest : public ::testing::Test {
 protected:
  HostLimitsTest() {
    Write("proc/meminfo",
          "MemTotal: 100 kB\nMemFree: 1 kB\nMemAvailable: 60 kB\n");
  }
  ~HostLimitsTest() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

  std::filesystem::path root_ =
      ::testing::TempDir() + "quire-limits-" + std::to_string(getpid());
};

TEST_F(HostLimitsTest, TheTightestAncestorWins) {
  Write("proc/self/cgroup", "0::/pod/worker\n");
  Write("sys/fs/cgroup/pod/worker/cpu.max", "max 100000\n");
  Write("sys/fs/cgroup/pod/worker/memory.max", "max\n");
  EXPECT_FALSE(CoreQuota(root_).has_value());
  EXPECT_EQ(HostMemory(root_).free, 60 * 1024);

  Write("sys/fs/cgroup/cpu.max", "800000 100000\n");
  Write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  Write("sys/fs/cgroup/pod/memory.max", "5000\n");
  Write("sys/fs/cgroup/pod/memory.stat", "anon 2000\nfile 2500\n");
  EXPECT_EQ(CoreQuota(root_).value_or(0), 3);
  EXPECT_EQ(HostMemory(root_).total, 5000);
  EXPECT_EQ(HostMemory(root_).free, 3000);
}

TEST_F(HostLimitsTest, ReadsVersionOne) {
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_FALSE(CoreQuota(root_).has_value());
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n");
  EXPECT_EQ(CoreQuota(root_).value_or(0), 1);
  EXPECT_EQ(HostMemory(root_).total, 4096);
}

}  // namespace
}  // namespace quire::cpu
