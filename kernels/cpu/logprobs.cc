#include "kernels/cpu/logprobs.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "kernels/cpu/gather.h"
#include "kernels/cpu/vector_math.h"

namespace quire::cpu {
namespace {

// What some of the vocabulary contributes to a row. It holds raw logits.
struct Summary {
  float max = -INFINITY;
  float sum = 0;  // Of exp(logit - max).
  float chosen = -INFINITY;
  int32_t top_count = 0;
  TokenLogprob top[kMaxTopLogprobs];

  // Keeps the best `limit`. Of equal logits, the one offered first wins.
  void Offer(TokenLogprob entry, int limit) {
    int at = top_count;
    for (; at > 0 && top[at - 1].logprob < entry.logprob; --at) {
      if (at < limit) top[at] = top[at - 1];
    }
    if (at < limit) top[at] = entry;
    top_count = std::min(top_count + 1, limit);
  }
};

Summary Summarize(const float* logits, const VocabShard& vocab, int32_t token,
                  int num_top) {
  Summary summary;
  summary.max = MaxLogit(logits, vocab.count);
  if (summary.max != -INFINITY) {
    summary.sum = SumExp(logits, vocab.count, summary.max);
  }
  if (token >= vocab.first && token - vocab.first < vocab.count) {
    summary.chosen = logits[token - vocab.first];
  }
  if (num_top == 0) return summary;
  float floor = -INFINITY;
  for (int i = 0;
       (i = FindAtLeast(logits, i, vocab.count, floor)) < vocab.count; ++i) {
    summary.Offer({vocab.first + i, logits[i]}, num_top);
    if (summary.top_count == num_top) floor = summary.top[num_top - 1].logprob;
  }
  return summary;
}

// `part` covers higher ids than `whole` does so far.
void Merge(const Summary& part, int num_top, Summary& whole) {
  if (part.max != -INFINITY) {
    const float max = std::max(whole.max, part.max);
    whole.sum = whole.sum * std::exp(whole.max - max) +
                part.sum * std::exp(part.max - max);
    whole.max = max;
  }
  if (part.chosen != -INFINITY) whole.chosen = part.chosen;
  for (const TokenLogprob& entry : std::span(part.top, part.top_count)) {
    whole.Offer(entry, num_top);
  }
}

void Report(const Summary& whole, int num_top, LogprobRecord& record) {
  const float log_sum = std::log(whole.sum);
  record.logprob = whole.chosen - whole.max - log_sum;
  for (int i = 0; i < num_top; ++i) {
    const TokenLogprob& entry = whole.top[i];
    record.top[i] =
        i < whole.top_count
            ? TokenLogprob{entry.token, entry.logprob - whole.max - log_sum}
            : TokenLogprob{kNone, -INFINITY};
  }
}

}  // namespace

void ComputeLogprobs(const VocabShard& vocab, const LogprobArgs& args,
                     Communicator& communicator, ThreadPool& pool) {
  const int rows = args.logits.rows;
  if (rows == 0) return;
  std::vector<Summary> own(rows);
  pool.ForEachRow(rows, vocab.count, [&](int row) {
    if (args.tokens[row] == kNone) return;
    own[row] = Summarize(args.logits.Row<float>(row), vocab, args.tokens[row],
                         args.num_top);
  });
  const std::vector<Summary> all = GatherFromRanks(communicator, own);

  std::vector<int32_t> greater(rows);
  pool.ForEachRow(rows, vocab.count, [&](int row) {
    if (args.tokens[row] == kNone) return;
    Summary whole;
    for (int rank = 0; rank < communicator.size(); ++rank) {
      Merge(all[rank * rows + row], args.num_top, whole);
    }
    if (communicator.rank() == 0) Report(whole, args.num_top, args.out[row]);
    greater[row] =
        CountGreater(args.logits.Row<float>(row), vocab.count, whole.chosen);
  });
  if (communicator.size() > 1) {
    communicator.AllReduce(greater.data(), rows, DType::kInt32);
  }
  if (communicator.rank() != 0) return;
  for (int row = 0; row < rows; ++row) {
    if (args.tokens[row] != kNone) args.out[row].rank = 1 + greater[row];
  }
}

}  // namespace quire::cpu
