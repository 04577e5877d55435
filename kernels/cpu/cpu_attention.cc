#include "kernels/cpu/cpu_attention.h"

#include <algorithm>
#include <bit>
#include <span>
#include <vector>

#include "common/status.h"
#include "kernels/cpu/attention_kernel.h"
#include "kernels/cpu/scratch.h"

namespace quire::cpu {
namespace {

class CpuAttention final : public Attention {
 public:
  CpuAttention(const AttentionSpec& spec, ThreadPool& pool)
      : spec_(spec), group_(spec.num_heads / spec.num_kv_heads), pool_(pool) {}

  void Plan(const SlotTable& /*slots*/, const Batch& batch) override {
    const std::span spans(batch.spans, batch.shape.num_sequences);
    int total = 0;
    for (const SequenceSpan& span : spans) {
      total += span.num_queries * spec_.num_heads;
    }
    // Large tiles read the keys less often, but every thread needs work.
    const int tile = std::clamp(total / (2 * pool_.size()), 1, kMaxTileQueries);
    tasks_.clear();
    for (const SequenceSpan& span : spans) {
      const int count = span.num_queries * group_;
      for (int kv_head = 0; kv_head < spec_.num_kv_heads; ++kv_head) {
        for (int first = 0; first < count; first += tile) {
          tasks_.push_back(
              {span, kv_head, first, std::min(tile, count - first)});
        }
      }
    }
  }

  void Run(const SlotTable& slots, const Batch& /*batch*/,
           const Matrix& queries, const KvCache& cache,
           const Matrix& out) override {
    const int64_t per_thread = kChunkKeys * spec_.head_dim;
    float* scratch = scratch_.Reserve(pool_.size() * per_thread);
    pool_.Run(tasks_.size(), [&](int index, int thread) {
      const Task& task = tasks_[index];
      Query tile[kMaxTileQueries];
      for (int i = 0; i < task.count; ++i) {
        tile[i] = Locate(task, task.first + i, queries, out);
      }
      Attend({.queries = std::span(tile, task.count),
              .cache = cache,
              .blocks = slots.BlocksOf(task.span.slot),
              .kv_head = task.kv_head,
              .scale = spec_.scale,
              .scratch = scratch + thread * per_thread});
    });
  }

 private:
  // Some of the queries of one KV head, numbered by token and then by head.
  struct Task {
    SequenceSpan span;
    int kv_head = 0;
    int first = 0;
    int count = 0;
  };

  Query Locate(const Task& task, int number, const Matrix& queries,
               const Matrix& out) const {
    const SequenceSpan& span = task.span;
    const int token = number / group_;
    const int row = span.first_token + token;
    const int col = (task.kv_head * group_ + number % group_) * spec_.head_dim;
    const int position = span.context - span.num_queries + token;
    return {.vector = queries.Row<float>(row) + col,
            .out = out.Row<float>(row) + col,
            .begin =
                spec_.window > 0 ? std::max(position - spec_.window + 1, 0) : 0,
            .end = spec_.causal ? position + 1 : span.context};
  }

  AttentionSpec spec_;
  int group_;  // Query heads for each KV head.
  ThreadPool& pool_;
  std::vector<Task> tasks_;
  Scratch scratch_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Attention>> CreateAttention(
    const AttentionSpec& spec, ThreadPool& pool) {
  if (spec.head_dim <= 0 || spec.head_dim % 16 != 0) {
    return InvalidArgument("head size ", spec.head_dim,
                           " is not served: the CPU needs a multiple of 16");
  }
  if (spec.block_size <= 0 || !std::has_single_bit<unsigned>(spec.block_size)) {
    return InvalidArgument("block size ", spec.block_size,
                           " is not served: the CPU needs a power of two");
  }
  if (spec.num_kv_heads <= 0 || spec.num_heads % spec.num_kv_heads != 0) {
    return InvalidArgument(spec.num_heads, " query heads cannot share ",
                           spec.num_kv_heads, " KV heads evenly");
  }
  return std::make_unique<CpuAttention>(spec, pool);
}

}  // namespace quire::cpu
