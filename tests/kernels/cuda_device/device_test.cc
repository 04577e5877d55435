#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <thread>

#include "kernels/cpu/cpu_backend.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/cuda_test.h"

namespace quire {
namespace {

using Words = std::vector<int32_t>;

Words Count(int size, int32_t first) {
  Words words(size);
  std::iota(words.begin(), words.end(), first);
  return words;
}

template <typename T>
struct Staged {
  Staged(Device& device, const std::vector<T>& values)
      : buffer(OrDie(device.AllocateStaging(values.size() * sizeof(T)))),
        span(static_cast<T*>(buffer.get()), values.size()) {
    std::copy(values.begin(), values.end(), span.begin());
  }

  Buffer buffer;
  std::span<T> span;
};

TEST(CudaDeviceCreation, RefusesAGpuThatIsNotThere) {
  for (const int id : {-1, cuda::CountDevices()}) {
    const auto device = cuda::CudaDevice::Create(id);
    ASSERT_FALSE(device.ok());
    EXPECT_TRUE(device.status().message().find("no GPU") !=
                absl::string_view::npos)
        << device.status();
  }
}

class CudaDeviceTest : public CudaPathTest {};
QUIRE_TEST_CUDA_PATHS(CudaDeviceTest);

TEST_P(CudaDeviceTest, AllocationsAreZeroedAlignedAndCounted) {
  for (const int size : {0, 1, 1000, 1000}) {
    const DeviceArray<int32_t> array(gpu(), size);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(array.data()) % 256, 0U);
    EXPECT_EQ(array.Read(), Words(size));
    EXPECT_EQ(gpu().memory().allocated, 4 * size);
    array.Write(Count(size, 1));
  }
  EXPECT_EQ(gpu().memory().allocated, 0);
}

TEST_P(CudaDeviceTest, OutOfMemoryGivesTheNumbersAndHarmsNothing) {
  const absl::Status status = gpu().Allocate(int64_t{1} << 42).status();
  EXPECT_EQ(status.code(), absl::StatusCode::kResourceExhausted);
  EXPECT_TRUE(status.message().find("4194304 MiB") != absl::string_view::npos)
      << status;
  EXPECT_EQ(DeviceArray<int32_t>(gpu(), Count(5, 1)).Read(), Count(5, 1));
}

TEST_P(CudaDeviceTest, CopiesRangesOfAnySizeAndAlignment) {
  constexpr int kSize = 400000;
  const Staged<int32_t> in(gpu(), Count(kSize, 1));
  const DeviceArray<int32_t> middle(gpu(), kSize);
  const Staged<int32_t> out(gpu(), Words(kSize));
  std::vector<CopyRange> up;
  std::vector<CopyRange> down;
  Words expected(kSize);
  Words sizes = {131075, 0, 70001, 513, 4099};
  for (int i = 0; i < 600; ++i) sizes.push_back(1 + i % 9);
  int at = 0;
  for (const int size : sizes) {
    up.push_back({middle.data() + at, &in.span[at], 4 * size});
    down.push_back({&out.span[at], middle.data() + at, 4 * size});
    std::copy_n(&in.span[at], size, &expected[at]);
    at += size + 1;
  }
  const Staged<CopyRange> staged_up(gpu(), up);
  const Staged<CopyRange> staged_down(gpu(), down);
  gpu().Copy({});
  gpu().Copy(staged_up.span);
  gpu().Copy(staged_down.span);
  EXPECT_EQ(middle.Read(), expected);
  EXPECT_EQ(Words(out.span.begin(), out.span.end()), expected);
}

TEST_P(CudaDeviceTest, GraphsRunLaterAndSeeNewStagedData) {
  const Staged<int32_t> in(gpu(), Count(8, 1));
  const DeviceArray<int32_t> out(gpu(), 8);
  const Staged<CopyRange> ranges(gpu(), {{out.data(), in.span.data(), 32}});
  const auto graph = OrDie(gpu().Capture([&] { gpu().Copy(ranges.span); }));
  EXPECT_EQ(out.Read(), Words(8));
  const auto start = gpu().CreateEvent();
  const auto end = gpu().CreateEvent();
  for (int replay = 0; replay < 20; ++replay) {
    std::iota(in.span.begin(), in.span.end(), replay);
    start->Record();
    graph->Launch();
    end->Record();
    while (!OrDie(end->Done())) std::this_thread::yield();
    EXPECT_GT(end->SecondsSince(*start), 0);
    EXPECT_EQ(out.Read(), Count(8, replay));
  }
}

// As in serving: the stream never drains, and the host rewrites the staging
// memory of one step while the other runs.
TEST_P(CudaDeviceTest, CopiesSeeStagingMemoryThatIsReused) {
  constexpr int kSteps = 400;
  const Staged<int32_t> in(gpu(), Words(2));
  const Staged<CopyRange> ranges(gpu(), std::vector<CopyRange>(2));
  const DeviceArray<int32_t> out(gpu(), kSteps);
  const DeviceMatrix busywork =
      PoisonedMatrix(gpu(), DType::kFloat32, 8, 1 << 19);
  const std::unique_ptr<Event> copied[] = {gpu().CreateEvent(),
                                           gpu().CreateEvent()};
  for (int step = 0; step < kSteps; ++step) {
    const int turn = step % 2;
    while (!OrDie(copied[turn]->Done())) std::this_thread::yield();
    in.span[turn] = step + 1;
    ranges.span[turn] = {out.data() + step, &in.span[turn], 4};
    gpu().FillRandom(busywork, 1, step);
    gpu().Copy(ranges.span.subspan(turn, 1));
    copied[turn]->Record();
  }
  EXPECT_EQ(out.Read(), Count(kSteps, 1));
}

TEST_P(CudaDeviceTest, KeepsTheFirstFailure) {
  const auto device = OrDie(cuda::CudaDevice::Create(0));
  const auto graph = device->Capture([&] {
    device->Fail(absl::InternalError("first"));
    device->Check(cudaErrorInvalidValue, "second");
  });
  EXPECT_EQ(graph.status().message(), "first");
  EXPECT_EQ(device->Synchronize().message(), "first");
}

TEST_P(CudaDeviceTest, LoadsStridedUnalignedAndLargeSources) {
  struct Shape {
    int rows, cols, gap;
    DType dtype;
  };
  for (const auto [rows, cols, gap, dtype] :
       {Shape{3, 5, 2, DType::kBFloat16}, Shape{1300, 4096, 0, DType::kFloat32},
        Shape{2, 1100001, 7, DType::kFloat32}}) {
    const std::vector<float> values = RandomValues(int64_t{rows} * cols, rows);
    const int64_t stride = cols + gap;
    std::vector<char> source(1 + rows * stride * 2);
    for (int row = 0; row < rows; ++row) {
      ConvertFloats(&values[row * cols], DType::kFloat32,
                    &source[row * stride * 2], DType::kBFloat16, cols);
    }
    std::memmove(&source[1], source.data(), source.size() - 1);
    const DeviceMatrix matrix = PoisonedMatrix(gpu(), dtype, rows, cols + gap);
    const WeightCopy copy{matrix.Cols(0, cols), &source[1], DType::kBFloat16,
                          stride};
    ASSERT_EQ(gpu().Load({&copy, 1}), absl::OkStatus());
    EXPECT_TRUE(
        AllClose(ReadMatrix(gpu(), copy.destination), values, {}, cols));
    for (const float untouched : ReadMatrix(gpu(), matrix.Cols(cols, gap))) {
      EXPECT_TRUE(std::isnan(untouched));
    }
  }
}

TEST_P(CudaDeviceTest, FillsAsTheCpuDoesFromAnyThread) {
  const auto cpu = CreateCpuBackend(1);
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    const auto fill = [&](Device& device) {
      const DeviceMatrix matrix = PoisonedMatrix(device, dtype, 2051, 1031);
      std::thread([&] { device.FillRandom(matrix, 0.3F, 11); }).join();
      return ReadMatrix(device, matrix);
    };
    EXPECT_TRUE(AllClose(fill(gpu()), fill(cpu->device()), {}, 1031));
  }
}

}  // namespace
}  // namespace quire
