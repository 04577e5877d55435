#include "worker/models/model_context.h"

namespace quire {

Rope ModelContext::RopeFor(const RopeConfig& config) {
  for (const auto& [known, rope] : ropes_) {
    if (known == config) return rope;
  }
  const Rope rope{
      .table = arena_.NewCopy(BuildRopeTable(config, options_.max_model_len)),
      .dim = config.dim(),
      .interleaved = config.interleaved};
  ropes_.emplace_back(config, rope);
  return rope;
}

}  // namespace quire
