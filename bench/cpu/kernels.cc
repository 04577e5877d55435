// The CPU kernels on one thread, in the shapes of SmolLM2-135M and Qwen3-8B.

#include <benchmark/benchmark.h>

#include <numeric>
#include <vector>

#include "common/integer_math.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/single_rank.h"

namespace quire {
namespace {

class Bench {
 public:
  Backend& backend() { return *backend_; }

  Matrix Random(DType dtype, int rows, int cols, float scale = 1) {
    Device& device = backend_->device();
    buffers_.push_back(device.Allocate(SizeOf(dtype) * rows * cols).value());
    const Matrix matrix{buffers_.back().get(), dtype, rows, cols, cols};
    device.FillRandom(matrix, scale, buffers_.size());
    return matrix;
  }

 private:
  std::unique_ptr<Backend> backend_ = CreateCpuBackend(1);
  std::vector<Buffer> buffers_;
};

void ReportFlops(benchmark::State& state, double per_iteration) {
  state.counters["FLOP"] = {per_iteration,
                            benchmark::Counter::kIsIterationInvariantRate};
}

// Cycles through more weights than a cache holds, as a model does.
void Project(benchmark::State& state) {
  constexpr int64_t kTotalBytes = int64_t{256} << 20;
  const int rows = state.range(0);
  const int outputs = state.range(1);
  const int inputs = state.range(2);
  const int64_t bytes = int64_t{2} * outputs * inputs;
  const int layers = CeilDiv(kTotalBytes, bytes);
  Bench bench;
  const Matrix weights =
      bench.Random(DType::kBFloat16, layers * outputs, inputs);
  const Matrix x = bench.Random(DType::kFloat32, rows, inputs);
  const Matrix out = bench.Random(DType::kFloat32, rows, outputs);
  int layer = 0;
  while (state.KeepRunning()) {
    bench.backend().layers().Project(
        x, {weights.Rows(layer * outputs, outputs)}, out);
    layer = (layer + 1) % layers;
  }
  state.SetBytesProcessed(state.iterations() * bytes);
  ReportFlops(state, 2.0 * rows * outputs * inputs);
}
BENCHMARK(Project)
    ->ArgNames({"rows", "out", "in"})
    ->ArgsProduct({{1, 4, 512}, {3072}, {576}})
    ->ArgsProduct({{1, 512}, {576}, {1536}})
    ->ArgsProduct({{1, 128}, {4096}, {4096}});

void Attend(benchmark::State& state) {
  const int tokens = state.range(0);
  const int context = state.range(1);
  const DType dtype = state.range(2) == 16 ? DType::kBFloat16 : DType::kFloat32;
  const AttentionSpec spec{.num_heads = 9,
                           .num_kv_heads = 3,
                           .head_dim = 64,
                           .block_size = 16,
                           .scale = 0.125};
  const int width = spec.num_heads * spec.head_dim;
  Bench bench;
  const auto pages = [&] {
    return bench.Random(dtype, context * spec.num_kv_heads, spec.head_dim).data;
  };
  const KvCache cache{pages(),
                      pages(),
                      dtype,
                      context / spec.block_size,
                      spec.num_kv_heads,
                      spec.block_size,
                      spec.head_dim};
  std::vector<int32_t> blocks(cache.num_blocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  const SlotTable slots{.blocks = blocks.data()};
  SequenceSpan span{.slot = 0, .num_queries = tokens, .context = context};
  const Batch batch{.shape = {.num_sequences = 1}, .spans = &span};
  const Matrix queries = bench.Random(DType::kFloat32, tokens, width);
  const Matrix out = bench.Random(DType::kFloat32, tokens, width);
  const auto attention = bench.backend().CreateAttention(spec).value();
  attention->Plan(slots, batch);
  while (state.KeepRunning()) attention->Run(slots, batch, queries, cache, out);
  ReportFlops(state, 4.0 * width * tokens * (context - (tokens - 1) / 2.0));
}
BENCHMARK(Attend)
    ->ArgNames({"tokens", "context", "bits"})
    ->ArgsProduct({{1, 512}, {512}, {16, 32}});

void Sample(benchmark::State& state) {
  constexpr int kVocab = 49152;
  Bench bench;
  const auto sampler =
      bench.backend()
          .CreateSampler({.vocab = {0, kVocab, kVocab}, .max_rows = 1})
          .value();
  SequenceState sequence;
  SamplingState sampling{.temperature = 1, .top_k = 50, .top_p = 0.9};
  const SlotTable slots{.sequences = &sequence, .sampling = &sampling};
  SampleRow row{.slot = 0};
  int32_t token = 0;
  const SampleArgs args{.logits = bench.Random(DType::kFloat32, 1, kVocab, 10),
                        .rows = &row,
                        .stages = {.noise = state.range(0) != 0,
                                   .top_k = state.range(1) != 0,
                                   .top_p = state.range(2) != 0},
                        .tokens = &token};
  SingleRank communicator;
  for (; state.KeepRunning(); ++row.position)
    sampler->Sample(slots, args, communicator);
}
BENCHMARK(Sample)
    ->ArgNames({"noise", "top_k", "top_p"})
    ->Args({0, 0, 0})
    ->Args({1, 0, 0})
    ->Args({1, 0, 1})
    ->Args({1, 1, 1});

}  // namespace
}  // namespace quire

BENCHMARK_MAIN();
