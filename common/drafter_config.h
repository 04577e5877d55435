// The config.json of a DFlash drafter, in the z-lab or the speculators format.

#ifndef QUIRE_COMMON_DRAFTER_CONFIG_H_
#define QUIRE_COMMON_DRAFTER_CONFIG_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/model_config.h"

namespace quire {

struct DrafterConfig {
  ModelConfig model;         // The drafter's own layers.
  std::vector<bool> causal;  // By layer: whether a block's rows look only back.
  std::vector<int> taps;     // The target layers whose outputs it reads.
  int32_t mask_token = 0;
  int block_size = 0;  // As trained: the newest token and the drafts.
  int draft_vocab_size = 0;
};

// These refuse, by name, a drafter made for another target and any option that
// is not implemented.
absl::StatusOr<DrafterConfig> ParseDrafterConfig(std::string_view json,
                                                 const ModelConfig& target);
absl::StatusOr<DrafterConfig> ReadDrafterConfig(const std::string& folder,
                                                const ModelConfig& target);

}  // namespace quire

#endif  // QUIRE_COMMON_DRAFTER_CONFIG_H_
