#ifndef QUIRE_COMMON_CONFIG_OVERRIDES_H_
#define QUIRE_COMMON_CONFIG_OVERRIDES_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace quire {

// Returns config.json with the keys of --hf-overrides replaced. In a
// multimodal config they go to text_config. New RoPE settings replace the old
// under either spelling, but keep the base and rotary width unless they give
// their own.
absl::StatusOr<std::string> ApplyConfigOverrides(std::string_view config_json,
                                                 std::string_view overrides);

}  // namespace quire

#endif  // QUIRE_COMMON_CONFIG_OVERRIDES_H_
