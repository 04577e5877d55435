#include "worker/models/vocabulary.h"

#include "common/status.h"

namespace quire {

void Embedding::Run(LayerOps& ops, const Pass& pass, const Matrix& out) const {
  ops.Embed({.tokens = pass.batch.tokens,
             .table = table.Top(tokens.count),
             .first_token = tokens.first,
             .scale = scale,
             .out = out});
  AllReduce(pass.communicator, out);
  for (const auto& [first, rows, prefix] : pass.adapters.virtual_rows) {
    if (!prefix) ops.GatherRows(rows, nullptr, out.Rows(first, rows.rows));
  }
}

absl::StatusOr<Head> Head::Create(ModelContext& context, const Matrix& weight,
                                  const Slice& tokens) {
  const SamplerSpec spec{.vocab = {tokens.first, tokens.count, tokens.width},
                         .max_rows = context.max_samples(),
                         .num_ranks = context.shard().size};
  QUIRE_ASSIGN_OR_RETURN(auto sampler, context.backend().CreateSampler(spec));
  const Matrix logits =
      context.arena().NewMatrix(spec.max_rows, tokens.width, DType::kFloat32);
  QUIRE_RETURN_IF_ERROR(context.arena().status());
  return Head(context.backend().layers(), weight, logits, std::move(sampler));
}

Matrix Head::Logits(const Matrix& hidden) {
  ops_->Project(hidden, linear_, logits(hidden.rows));
  return logits(hidden.rows);
}

}  // namespace quire
