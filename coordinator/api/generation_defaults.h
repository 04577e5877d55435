// What a request gets for the settings that it leaves out.

#ifndef QUIRE_COORDINATOR_API_GENERATION_DEFAULTS_H_
#define QUIRE_COORDINATOR_API_GENERATION_DEFAULTS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/api/options.h"
#include "coordinator/api/request/api_request.h"

namespace quire {

struct GenerationDefaults {
  // --override-generation-config wins over the file that --generation-config
  // selects. End tokens always come from the model's own file as well.
  static absl::StatusOr<GenerationDefaults> Load(
      const FrontendOptions& options);

  SamplingOptions sampling;  // A member that is absent is neutral.
  std::optional<int64_t> max_tokens;
  // Whether max_tokens also caps what a request asks for. As in vLLM, it does
  // when the operator set it rather than the model's author.
  bool max_tokens_is_cap = false;
  std::vector<int32_t> eos_tokens;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_GENERATION_DEFAULTS_H_
