#ifndef QUIRE_WORKER_MODELS_MODEL_CONTEXT_H_
#define QUIRE_WORKER_MODELS_MODEL_CONTEXT_H_

#include <algorithm>
#include <utility>
#include <vector>

#include "common/rope.h"
#include "common/worker_options.h"
#include "kernels/arena.h"
#include "kernels/backend.h"
#include "worker/models/pass_adapters.h"
#include "worker/models/shard.h"

namespace quire {

// What the models on one worker share. It owns their memory, less the KV pool.
class ModelContext {
 public:
  ModelContext(Backend& backend, WorkerOptions options, int rank)
      : backend_(&backend),
        options_(std::move(options)),
        shard_{rank, options_.tensor_parallel_size},
        arena_(backend.device()) {}

  Backend& backend() const { return *backend_; }
  const WorkerOptions& options() const { return options_; }
  const Shard& shard() const { return shard_; }
  Arena& arena() { return arena_; }

  int max_samples() const {
    return MaxSamplesPerStep(options_.max_num_seqs,
                             options_.speculation.max_drafts);
  }

  // A draft block keeps its full length however few of its drafts are verified:
  // its rows see each other, and a drafter may fail on a shorter block.
  int max_draft_tokens() const {
    return std::min(options_.max_num_seqs, max_samples() / 2) *
           (options_.speculation.max_drafts + 1);
  }

  // Equal settings get the same table, which covers the served length.
  Rope RopeFor(const RopeConfig& config);

 private:
  Backend* backend_;
  WorkerOptions options_;
  Shard shard_;
  Arena arena_;
  std::vector<std::pair<RopeConfig, Rope>> ropes_;
};

// The inputs of a forward pass that change from step to step.
struct Pass {
  const SlotTable& slots;
  const Batch& batch;
  Communicator& communicator;
  PassAdapters adapters;
};

}  // namespace quire

#endif  // QUIRE_WORKER_MODELS_MODEL_CONTEXT_H_
