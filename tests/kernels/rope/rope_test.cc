// DeepSeek V4's forms of RoPE on both backends, against transformers.

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "common/file.h"
#include "common/json_field.h"
#include "common/rope_scaling.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/device_data.h"
#ifdef QUIRE_TEST_CUDA
#include "kernels/cuda/layers/cuda_layer_ops.h"
#include "tests/kernels/support/cuda_test.h"
#endif

namespace quire {
namespace {

constexpr int kHeads = 9;
constexpr int kRotated = 64;

std::vector<float> Floats(const JsonField& list) {
  std::vector<float> values;
  for (const JsonField& item : list.Items()) {
    values.push_back(static_cast<float>(item.Number()));
  }
  return values;
}

void ExpectCase(Device& device, LayerOps& ops, const std::vector<float>& head,
                const JsonField& test_case, Tolerance tolerance) {
  const auto head_dim = static_cast<int>(head.size());
  const auto stride = static_cast<int>(test_case["stride"].Integer(1, 128));
  const std::vector<float> entries = Floats(test_case["entries"]);
  const RopeConfig rope =
      ScaleRope(test_case["rope"],
                {.theta = test_case["rope"]["rope_theta"].Number(),
                 .dim = kRotated,
                 .max_positions = 1 << 20,
                 .original_positions = 65536})
          .rope;
  const DeviceArray<float> table(
      device,
      BuildRopeTable(rope, static_cast<int>(entries.back()) * stride + 1));
  const DeviceArray<int32_t> positions(
      device, std::vector<int32_t>(entries.begin(), entries.end()));

  std::vector<float> input;
  std::vector<float> expected;
  for (const JsonField& row : test_case["rotated"].Items()) {
    const std::vector<float> rotated = Floats(row);
    for (int i = 0; i < kHeads; ++i) {
      input.insert(input.end(), head.begin(), head.end());
      expected.insert(expected.end(), head.begin(), head.end() - kRotated);
      expected.insert(expected.end(), rotated.begin(), rotated.end());
    }
  }
  const DeviceMatrix x =
      UploadMatrix(device, device.activation_dtype(),
                   static_cast<int>(entries.size()), kHeads * head_dim, input);
  ops.Rotate({.x = x,
              .head_dim = head_dim,
              .rope = {table.data(), kRotated, head_dim - kRotated, true},
              .positions = positions.data(),
              .position_stride = stride,
              .inverse = test_case["inverse"].Bool()});
  EXPECT_TRUE(AllClose(ReadMatrix(device, x), expected, tolerance, x.cols))
      << test_case.name();
}

void ExpectTransformers(Device& device, LayerOps& ops, Tolerance tolerance) {
  const JsonField reference = OrDie(JsonField::ParseObject(OrDie(
      ReadTextFile(QUIRE_TEST_DATA "/references/deepseek_v4_rope.json"))));
  const std::vector<JsonField> cases = reference["cases"].Items();
  ASSERT_EQ(cases.size(), 5);
  for (const JsonField& test_case : cases) {
    ExpectCase(device, ops, Floats(reference["head"]), test_case, tolerance);
  }
}

TEST(CpuRopeTest, MatchesDeepSeekV4) {
  const std::unique_ptr<Backend> backend = CreateCpuBackend(2);
  ExpectTransformers(backend->device(), backend->layers(), {1e-3, 0});
}

#ifdef QUIRE_TEST_CUDA
using CudaRopeTest = CudaTest;

TEST_F(CudaRopeTest, MatchesDeepSeekV4) {
  ExpectTransformers(gpu(), *OrDie(cuda::CreateLayerOps(gpu())),
                     {1e-3, kBFloat16Rounding});
}
#endif

}  // namespace
}  // namespace quire
