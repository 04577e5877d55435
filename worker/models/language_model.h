#ifndef QUIRE_WORKER_MODELS_LANGUAGE_MODEL_H_
#define QUIRE_WORKER_MODELS_LANGUAGE_MODEL_H_

#include <memory>

#include "absl/status/statusor.h"
#include "common/model_config.h"
#include "worker/models/decoder_stack.h"
#include "worker/models/model_context.h"
#include "worker/models/vocabulary.h"

namespace quire {

// One rank's shard of the served model.
struct LanguageModel {
  static absl::StatusOr<std::unique_ptr<LanguageModel>> Load(
      ModelContext& context);

  ModelConfig config;
  Embedding embedding;
  DecoderStack stack;
  Head head;
};

}  // namespace quire

#endif  // QUIRE_WORKER_MODELS_LANGUAGE_MODEL_H_
