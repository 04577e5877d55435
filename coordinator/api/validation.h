// The one validator: turns any protocol's request into the engine's.
// An error's message starts with the field's name and a colon.

#ifndef QUIRE_COORDINATOR_API_VALIDATION_H_
#define QUIRE_COORDINATOR_API_VALIDATION_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "coordinator/api/generation_defaults.h"
#include "coordinator/api/request/api_request.h"
#include "coordinator/engine/request.h"

namespace quire {

// Token ids and logprobs with which one reply may describe its prompts. They
// cost the caller nothing to multiply, and the server much to write.
inline constexpr int64_t kMaxPromptDetails = int64_t{1} << 22;
// Logprobs of output tokens and their alternatives in a reply that is not
// streamed, which is held until it is whole.
inline constexpr int64_t kMaxOutputLogprobs = int64_t{1} << 22;
inline constexpr size_t kMaxStopStrings = 64;
inline constexpr size_t kMaxStopStringBytes = 1024;
inline constexpr size_t kMaxRequestIdBytes = 256;
inline constexpr size_t kMaxCacheSaltBytes = 1024;

struct ModelLimits {
  int32_t vocab_size = 0;
  int32_t max_model_len = 0;
};

// The model's own end tokens share the device's list with the request's.
size_t MaxStopTokenIds(const GenerationDefaults& defaults);

absl::Status CheckTokenIds(std::string_view field, std::span<const int32_t> ids,
                           int32_t vocab_size);

// Each setting comes from `given`, or else from `defaults`, or else is neutral.
absl::StatusOr<SamplingParams> ResolveSampling(const SamplingOptions& given,
                                               const SamplingOptions& defaults);

// Checks what is common to the request's prompts. The result lacks the prompt,
// the token limits and the seed.
absl::StatusOr<GenerationRequest> ResolveOptions(
    const ApiRequest& request, const GenerationDefaults& defaults,
    ModelLimits limits);

// Completes a copy of ResolveOptions's result with one prompt.
absl::Status ResolvePrompt(const ApiRequest& request,
                           const GenerationDefaults& defaults,
                           ModelLimits limits, std::vector<int32_t> prompt,
                           GenerationRequest& resolved);

// `prompt_tokens` is the sum over the request's prompts.
absl::Status CheckPromptDetails(const ApiRequest& request,
                                int64_t prompt_tokens);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_VALIDATION_H_
