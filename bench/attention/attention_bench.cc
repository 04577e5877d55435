// Times paged attention. Each argument names a case, or sets an option for the
// cases after it; docs/kernels/attention.md lists both.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "bench/attention/neighbor.h"
#include "common/integer_math.h"
#include "common/status.h"
#include "kernels/cuda/attention/cuda_attention.h"
#include "tests/kernels/support/device_data.h"
#include "tests/kernels/support/sequences.h"

namespace quire {
namespace {

constexpr DType kType = DType::kBFloat16;
// Layers have their own caches, and together pass this, so L2 does not help.
constexpr int64_t kRotatedBytes = int64_t{256} << 20;
constexpr int kMinLayers = 4;
constexpr int kMaxLayers = 256;

constexpr const char* kStandardArguments[] = {"64x1x2048",
                                              "256x1x1024",
                                              "1x1x32768",
                                              "1x1x131072",
                                              "1x1x131072+31x1x4096",
                                              "64x1x1150",
                                              "256x1x384",
                                              "32x16x1024",
                                              "32x256x256",
                                              "8x1024x1024",
                                              "1x8192x8192",
                                              "1x32768x32768",
                                              "1x2048x131072",
                                              "neighbors=1",
                                              "1x1x128",
                                              "1x1x384",
                                              "1x1x640",
                                              "8x1x384",
                                              "1x16x128",
                                              "1x16x384",
                                              "1x16x640"};

struct Options {
  int heads = 32;
  int kv_heads = 8;
  int head_dim = 128;
  int block_size = 64;
  int form = 0;
  int neighbors = 0;
};

struct Sequence {
  int queries = 0;
  int context = 0;
};

absl::Status SetOption(const std::string& argument, Options& options) {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(argument, '=');
  const std::pair<const char*, int*> fields[] = {
      {"heads", &options.heads},       {"kv_heads", &options.kv_heads},
      {"head_dim", &options.head_dim}, {"block_size", &options.block_size},
      {"form", &options.form},         {"neighbors", &options.neighbors}};
  for (const auto& [name, field] : fields) {
    if (parts.first == name && absl::SimpleAtoi(parts.second, field)) {
      return absl::OkStatus();
    }
  }
  return InvalidArgument("unknown option or bad number: ", argument);
}

absl::StatusOr<std::vector<Sequence>> ParseCase(const std::string& name) {
  std::vector<Sequence> sequences;
  for (const absl::string_view term : absl::StrSplit(name, '+')) {
    const std::vector<std::string> parts = absl::StrSplit(term, 'x');
    int count = 0;
    Sequence size;
    if (parts.size() != 3 || !absl::SimpleAtoi(parts[0], &count) ||
        !absl::SimpleAtoi(parts[1], &size.queries) ||
        !absl::SimpleAtoi(parts[2], &size.context) || count < 1 ||
        size.queries < 1 || size.context < size.queries) {
      return InvalidArgument("expected SEQUENCESxQUERIESxCONTEXT, not ", term);
    }
    sequences.insert(sequences.end(), count, size);
  }
  std::stable_partition(sequences.begin(), sequences.end(), [](Sequence size) {
    return size.queries <= kMaxShortQuery;
  });
  return sequences;
}

// The median of several replays of a graph, after a warm-up.
double Seconds(Device& device, const std::function<void()>& queue_work) {
  constexpr int kReplays = 5;
  const auto graph = OrDie(device.Capture(queue_work));
  std::vector<std::unique_ptr<Event>> events;
  for (int i = 0; i <= kReplays; ++i) {
    graph->Launch();
    events.emplace_back(device.CreateEvent())->Record();
  }
  OrDie(device.Synchronize());
  std::vector<double> seconds(kReplays);
  for (int i = 0; i < kReplays; ++i) {
    seconds[i] = events[i + 1]->SecondsSince(*events[i]);
  }
  std::sort(seconds.begin(), seconds.end());
  return seconds[kReplays / 2];
}

DeviceMatrix Random(Device& device, int rows, int cols, float range) {
  DeviceMatrix matrix{{nullptr, kType, rows, cols, cols},
                      OrDie(device.Allocate(SizeOf(kType) * rows * cols))};
  matrix.data = matrix.buffer.get();
  device.FillRandom(matrix, range, /*seed=*/rows);
  return matrix;
}

// A batch whose pages are scattered over the pool.
struct Workload {
  Workload(Device& device, const std::vector<Sequence>& sequences,
           int block_size)
      : batch(device, Rows(sequences)) {
    std::vector<SequenceSpan> spans;
    int first_token = 0;
    for (const auto [queries, context] : sequences) {
      spans.push_back(
          {static_cast<int>(spans.size()), first_token, queries, context});
      first_token += queries;
      num_keys += context;
      num_scores += queries * (context - queries / 2.0);
      num_blocks += CeilDiv(context, block_size);
      slots.max_blocks =
          std::max(slots.max_blocks, CeilDiv(context, block_size));
    }
    batch.spans.Write(spans);
    std::vector<int32_t> pages(num_blocks);
    std::iota(pages.begin(), pages.end(), 0);
    std::shuffle(pages.begin(), pages.end(), std::mt19937(1));
    std::vector<int32_t> table(spans.size() * slots.max_blocks);
    auto page = pages.begin();
    for (const SequenceSpan& span : spans) {
      const int count = CeilDiv(span.context, block_size);
      std::copy_n(page, count, &table[span.slot * slots.max_blocks]);
      page += count;
    }
    blocks = {device, table};
    slots.blocks = blocks.data();
  }

  static std::vector<StepRow> Rows(const std::vector<Sequence>& sequences) {
    std::vector<StepRow> rows;
    rows.reserve(sequences.size());
    for (const Sequence& size : sequences) rows.push_back({0, size.queries, 0});
    return rows;
  }

  TestBatch batch;
  DeviceArray<int32_t> blocks;
  SlotTable slots;
  int num_blocks = 0;
  int64_t num_keys = 0;
  double num_scores = 0;  // For one head.
};

void Measure(cuda::CudaDevice& device, const std::string& name,
             const Options& options) {
  const Workload work(device, OrDie(ParseCase(name)), options.block_size);
  const Batch& batch = work.batch.batch;
  const auto attention = OrDie(cuda::CreateAttention(
      device, {.num_heads = options.heads,
               .num_kv_heads = options.kv_heads,
               .head_dim = options.head_dim,
               .block_size = options.block_size,
               .scale = 1 / std::sqrt(static_cast<float>(options.head_dim)),
               .max_sequences = batch.shape.num_sequences,
               .max_tokens = batch.shape.num_tokens,
               .form = static_cast<AttentionForm>(options.form)}));
  const int64_t bytes =
      2 * work.num_keys * options.kv_heads * options.head_dim * SizeOf(kType);
  const int num_layers = std::clamp<int64_t>(CeilDiv(kRotatedBytes, bytes),
                                             kMinLayers, kMaxLayers);
  const int rows = work.num_blocks * options.kv_heads * options.block_size;
  const int width = options.heads * options.head_dim;
  const DeviceMatrix pool =
      Random(device, 2 * num_layers * rows, options.head_dim, 1);
  // This range gives the scores a standard deviation of 1.
  const DeviceMatrix queries = Random(device, batch.shape.num_tokens, width, 3);
  const DeviceMatrix out = Random(device, batch.shape.num_tokens, width, 1);

  const auto time_layers = [&](bool attend) {
    return Seconds(device, [&] {
      for (int layer = 0; layer < num_layers; ++layer) {
        if (options.neighbors != 0) LaunchNeighbor(device);
        if (!attend) continue;
        attention->Run(work.slots, batch, queries,
                       {pool.Rows(2 * layer * rows, rows).data,
                        pool.Rows((2 * layer + 1) * rows, rows).data, kType,
                        work.num_blocks, options.kv_heads, options.block_size,
                        options.head_dim},
                       out);
      }
    });
  };
  constexpr int kPlans = 16;
  const double plans = Seconds(device, [&] {
    for (int i = 0; i < kPlans; ++i) attention->Plan(work.slots, batch);
  });
  const double seconds =
      (time_layers(true) - (options.neighbors != 0 ? time_layers(false) : 0)) /
      num_layers;
  std::printf("%-24s %10.2f us %6.2f TB/s %6.1f TFLOP/s   plan %5.1f us\n",
              name.c_str(), seconds * 1e6, bytes / seconds / 1e12,
              4 * work.num_scores * width / seconds / 1e12,
              plans / kPlans * 1e6);
}

void RunAll(std::vector<std::string> arguments) {
  if (arguments.empty()) {
    arguments.assign(std::begin(kStandardArguments),
                     std::end(kStandardArguments));
  }
  const auto device = OrDie(cuda::CudaDevice::Create(0));
  std::printf("%s\n", device->name().c_str());
  Options options;
  for (const std::string& argument : arguments) {
    if (argument.find('=') == std::string::npos) {
      Measure(*device, argument, options);
    } else {
      OrDie(SetOption(argument, options));
      std::printf("%s\n", argument.c_str());
    }
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace quire

int main(int argc, char** argv) { quire::RunAll({argv + 1, argv + argc}); }
