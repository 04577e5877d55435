// The vocabulary-parallel ends of a model.

#ifndef QUIRE_WORKER_MODELS_VOCABULARY_H_
#define QUIRE_WORKER_MODELS_VOCABULARY_H_

#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "worker/models/model_context.h"
#include "worker/models/shard.h"

namespace quire {

struct Embedding {
  Matrix table;
  Slice tokens;
  float scale = 1;

  void Run(LayerOps& ops, const Pass& pass, const Matrix& out) const;
};

// Turns hidden states into this rank's logits, and those into tokens.
class Head {
 public:
  static absl::StatusOr<Head> Create(ModelContext& context,
                                     const Matrix& weight, const Slice& tokens);

  // Valid until the next call. Takes at most max_rows() rows.
  Matrix Logits(const Matrix& hidden);
  // The first rows of the last call's result.
  Matrix logits(int rows) const { return logits_.Top(rows); }
  int max_rows() const { return logits_.rows; }
  Sampler& sampler() { return *sampler_; }

 private:
  Head(LayerOps& ops, const Matrix& weight, const Matrix& logits,
       std::unique_ptr<Sampler> sampler)
      : ops_(&ops),
        linear_{weight},
        logits_(logits),
        sampler_(std::move(sampler)) {}

  LayerOps* ops_;
  Linear linear_;
  Matrix logits_;
  std::unique_ptr<Sampler> sampler_;
};

}  // namespace quire

#endif  // QUIRE_WORKER_MODELS_VOCABULARY_H_
