#include "coordinator/api/validation.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <utility>

#include "common/status.h"
#include "coordinator/api/generation_reader.h"
#include "coordinator/text/utf8.h"

namespace quire {
namespace {

constexpr double kLargestFloat = std::numeric_limits<float>::max();
constexpr float kSmallestFloat = std::numeric_limits<float>::min();
constexpr double kMaxLogitBias = 100;
constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max();

struct RealSetting {
  std::string_view name;
  std::optional<double> SamplingOptions::* option;
  float SamplingParams::* parameter;
  double least;
  double most;
  bool excludes_zero;
  std::string_view rule;
};

constexpr RealSetting kRealSettings[] = {
    {"temperature", &SamplingOptions::temperature, &SamplingParams::temperature,
     0, kLargestFloat, false, "finite and at least 0"},
    {"top_p", &SamplingOptions::top_p, &SamplingParams::top_p, 0, 1, true,
     "above 0 and at most 1"},
    {"min_p", &SamplingOptions::min_p, &SamplingParams::min_p, 0, 1, false,
     "from 0 to 1"},
    {"repetition_penalty", &SamplingOptions::repetition_penalty,
     &SamplingParams::repetition_penalty, 0, kLargestFloat, true,
     "finite and above 0"},
    {"frequency_penalty", &SamplingOptions::frequency_penalty,
     &SamplingParams::frequency_penalty, -2, 2, false, "from -2 to 2"},
    {"presence_penalty", &SamplingOptions::presence_penalty,
     &SamplingParams::presence_penalty, -2, 2, false, "from -2 to 2"},
};

template <typename T>
std::optional<T> Either(std::optional<T> first, std::optional<T> second) {
  return first ? first : second;
}

absl::Status CheckRange(std::string_view field, std::optional<int64_t> value,
                        int64_t least, int64_t most) {
  if (!value || (*value >= least && *value <= most)) return absl::OkStatus();
  return InvalidArgument(field, ": must be from ", least, " to ", most,
                         ", not ", *value);
}

absl::Status CheckSize(std::string_view field, size_t size, size_t most,
                       std::string_view unit) {
  if (size <= most) return absl::OkStatus();
  return InvalidArgument(field, ": has ", size, " ", unit,
                         ", and the limit is ", most);
}

absl::StatusOr<std::vector<TokenBias>> ResolveLogitBias(
    const ApiRequest& request, int32_t vocab_size) {
  QUIRE_RETURN_IF_ERROR(CheckSize("logit_bias", request.logit_bias.size(),
                                  kMaxLogitBiases, "entries"));
  std::vector<TokenBias> biases;
  for (const auto& [token, bias] : request.logit_bias) {
    QUIRE_RETURN_IF_ERROR(CheckTokenIds("logit_bias", {&token, 1}, vocab_size));
    if (std::isnan(bias)) return InvalidArgument("logit_bias: has a NaN");
    biases.push_back({token, static_cast<float>(std::clamp(bias, -kMaxLogitBias,
                                                           kMaxLogitBias))});
  }
  return biases;
}

absl::Status CheckStops(const ApiRequest& request,
                        const GenerationDefaults& defaults,
                        int32_t vocab_size) {
  const std::string_view field = request.names.stop;
  QUIRE_RETURN_IF_ERROR(
      CheckSize(field, request.stop.size(), kMaxStopStrings, "strings"));
  for (const std::string& stop : request.stop) {
    if (stop.empty()) return InvalidArgument(field, ": has an empty string");
    if (!IsValidUtf8(stop)) return InvalidArgument(field, ": is not UTF-8");
    QUIRE_RETURN_IF_ERROR(CheckSize(field, stop.size(), kMaxStopStringBytes,
                                    "bytes in one string"));
  }
  QUIRE_RETURN_IF_ERROR(CheckSize("stop_token_ids",
                                  request.stop_token_ids.size(),
                                  MaxStopTokenIds(defaults), "ids"));
  return CheckTokenIds("stop_token_ids", request.stop_token_ids, vocab_size);
}

absl::Status CheckCounts(const ApiRequest& request) {
  const FieldNames& names = request.names;
  if (request.prompts.empty()) {
    return InvalidArgument(names.prompt, ": is required");
  }
  QUIRE_RETURN_IF_ERROR(CheckRange("n", request.n, 1, kMaxChoices));
  QUIRE_RETURN_IF_ERROR(CheckSize(names.prompt,
                                  request.prompts.size() * request.n,
                                  kMaxChoices, "choices (prompts times n)"));
  const bool scores_prompt = request.echo || request.prompt_logprobs;
  QUIRE_RETURN_IF_ERROR(CheckRange(names.max_tokens, request.max_tokens,
                                   scores_prompt ? 0 : 1, kMaxCount));
  QUIRE_RETURN_IF_ERROR(CheckRange("min_tokens", request.min_tokens, 0,
                                   request.max_tokens.value_or(kMaxCount)));
  QUIRE_RETURN_IF_ERROR(
      CheckRange(names.logprobs, request.logprobs, 0, kMaxTopLogprobs));
  QUIRE_RETURN_IF_ERROR(CheckRange(
      names.prompt_logprobs, request.prompt_logprobs, 0, kMaxTopLogprobs));
  if (request.truncate_prompt_tokens != -1) {
    QUIRE_RETURN_IF_ERROR(CheckRange("truncate_prompt_tokens",
                                     request.truncate_prompt_tokens, 1,
                                     kMaxCount));
  }
  QUIRE_RETURN_IF_ERROR(
      CheckSize("request_id", request.id.size(), kMaxRequestIdBytes, "bytes"));
  return CheckSize("cache_salt", request.cache_salt.size(), kMaxCacheSaltBytes,
                   "bytes");
}

void Truncate(const ApiRequest& request, int32_t max_model_len,
              std::vector<int32_t>& prompt) {
  if (!request.truncate_prompt_tokens) return;
  int64_t keep = *request.truncate_prompt_tokens;
  if (keep == -1) {
    const int64_t output = std::max<int64_t>(request.max_tokens.value_or(1), 1);
    keep = std::max<int64_t>(max_model_len - output, 1);
  }
  if (std::ssize(prompt) <= keep) return;
  if (request.truncate_right) {
    prompt.resize(keep);
  } else {
    prompt.erase(prompt.begin(), prompt.end() - keep);
  }
}

int64_t ChooseMaxTokens(const ApiRequest& request,
                        const GenerationDefaults& defaults, int64_t room) {
  const int64_t wanted = request.max_tokens.value_or(std::max(
      request.min_tokens,
      Either(defaults.max_tokens, request.default_max_tokens).value_or(room)));
  const int64_t cap = defaults.max_tokens_is_cap ? *defaults.max_tokens : room;
  return std::min({wanted, cap, room});
}

// Keeps within kMaxOutputLogprobs. A default shrinks, as it does to fit the
// context; the caller's own number is refused.
absl::StatusOr<int64_t> FitLogprobs(const ApiRequest& request,
                                    int64_t max_tokens) {
  if (request.stream || !request.logprobs) return max_tokens;
  const int64_t choices = std::ssize(request.prompts) * request.n;
  const int64_t most = kMaxOutputLogprobs / (choices * (1 + *request.logprobs));
  if (max_tokens <= most || !request.max_tokens)
    return std::min(max_tokens, most);
  return InvalidArgument(
      request.names.max_tokens, ": must be at most ", most,
      " here, since a reply that is not streamed holds at most ",
      kMaxOutputLogprobs, " logprobs");
}

}  // namespace

size_t MaxStopTokenIds(const GenerationDefaults& defaults) {
  return kMaxStopTokens - defaults.eos_tokens.size();
}

absl::Status CheckTokenIds(std::string_view field, std::span<const int32_t> ids,
                           int32_t vocab_size) {
  for (const int32_t id : ids) {
    if (id < 0 || id >= vocab_size) {
      return InvalidArgument(field, ": token id ", id,
                             " is outside the vocabulary of ", vocab_size);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<SamplingParams> ResolveSampling(
    const SamplingOptions& given, const SamplingOptions& defaults) {
  SamplingParams sampling;
  for (const RealSetting& setting : kRealSettings) {
    const std::optional<double> value =
        Either(given.*setting.option, defaults.*setting.option);
    if (!value) continue;
    const bool in_range = *value >= setting.least && *value <= setting.most;
    if (!in_range || (setting.excludes_zero && *value == 0)) {
      return InvalidArgument(setting.name, ": must be ", setting.rule, ", not ",
                             *value);
    }
    const auto rounded = static_cast<float>(*value);
    sampling.*setting.parameter =
        setting.excludes_zero ? std::max(rounded, kSmallestFloat) : rounded;
  }
  const int64_t top_k = Either(given.top_k, defaults.top_k).value_or(0);
  if (top_k < -1) {
    return InvalidArgument("top_k: must be at least -1, not ", top_k);
  }
  sampling.top_k =
      static_cast<int32_t>(std::clamp<int64_t>(top_k, 0, kMaxCount));
  return sampling;
}

absl::StatusOr<GenerationRequest> ResolveOptions(
    const ApiRequest& request, const GenerationDefaults& defaults,
    ModelLimits limits) {
  QUIRE_RETURN_IF_ERROR(CheckCounts(request));
  QUIRE_RETURN_IF_ERROR(CheckStops(request, defaults, limits.vocab_size));
  GenerationRequest resolved;
  SamplingParams& sampling = resolved.sampling;
  QUIRE_ASSIGN_OR_RETURN(sampling,
                         ResolveSampling(request.sampling, defaults.sampling));
  QUIRE_ASSIGN_OR_RETURN(sampling.logit_bias,
                         ResolveLogitBias(request, limits.vocab_size));
  if (sampling.top_k >= limits.vocab_size) sampling.top_k = 0;
  sampling.logprobs = static_cast<int32_t>(request.logprobs.value_or(-1));
  sampling.prompt_logprobs =
      static_cast<int32_t>(request.prompt_logprobs.value_or(-1));

  resolved.id = request.id;
  resolved.n = static_cast<int32_t>(request.n);
  resolved.stop_strings = request.stop;
  resolved.stop_token_ids = request.stop_token_ids;
  resolved.ignore_eos = request.ignore_eos;
  resolved.skip_special_tokens = Either(request.sampling.skip_special_tokens,
                                        defaults.sampling.skip_special_tokens)
                                     .value_or(true);
  resolved.include_stop_str_in_output = request.include_stop_str_in_output;
  resolved.priority = request.priority;
  resolved.cache_salt = request.cache_salt;
  resolved.arrival = request.arrival;
  return resolved;
}

absl::Status ResolvePrompt(const ApiRequest& request,
                           const GenerationDefaults& defaults,
                           ModelLimits limits, std::vector<int32_t> prompt,
                           GenerationRequest& resolved) {
  const FieldNames& names = request.names;
  if (prompt.empty()) return InvalidArgument(names.prompt, ": is empty");
  QUIRE_RETURN_IF_ERROR(CheckTokenIds(names.prompt, prompt, limits.vocab_size));
  const int32_t num_virtual = NumVirtualTokens(resolved.prompt_adapter);
  Truncate(request, limits.max_model_len - num_virtual, prompt);

  // Gateways recognise an overflow by the words "maximum context length".
  const auto overflow = [&](std::string_view field, int64_t output) {
    return InvalidArgument(
        field, ": this model's maximum context length is ",
        limits.max_model_len, " tokens, but the request needs ",
        num_virtual > 0 ? Concat(num_virtual, " for the adapter, ") : "",
        prompt.size(), " for the prompt and ", output, " for the output");
  };
  const int64_t room = limits.max_model_len - num_virtual - std::ssize(prompt);
  if (room < 1) {
    return overflow(names.prompt,
                    std::max<int64_t>(request.max_tokens.value_or(1), 1));
  }
  if (request.max_tokens > room && !request.max_tokens_may_shrink) {
    return overflow(names.max_tokens, *request.max_tokens);
  }
  QUIRE_ASSIGN_OR_RETURN(
      const int64_t max_tokens,
      FitLogprobs(request, ChooseMaxTokens(request, defaults, room)));
  QUIRE_RETURN_IF_ERROR(
      CheckRange("min_tokens", request.min_tokens, 0, max_tokens));

  resolved.prompt = std::move(prompt);
  resolved.max_tokens = static_cast<int32_t>(max_tokens);
  resolved.sampling.min_tokens = static_cast<int32_t>(request.min_tokens);
  resolved.sampling.seed =
      request.seed ? static_cast<uint64_t>(*request.seed) : RandomBits();
  return absl::OkStatus();
}

absl::Status CheckPromptDetails(const ApiRequest& request,
                                int64_t prompt_tokens) {
  if (!request.prompt_in_each_choice && !request.prompt_logprobs)
    return absl::OkStatus();
  const int64_t copies = request.prompt_in_each_choice ? request.n : 1;
  return CheckSize(
      request.prompt_logprobs ? request.names.prompt_logprobs : "n",
      prompt_tokens * copies * (1 + request.prompt_logprobs.value_or(0)),
      kMaxPromptDetails, "prompt tokens and alternatives to report");
}

}  // namespace quire
