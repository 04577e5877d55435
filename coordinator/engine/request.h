// What the engine is asked to generate, and the events it answers with.

#ifndef QUIRE_COORDINATOR_ENGINE_REQUEST_H_
#define QUIRE_COORDINATOR_ENGINE_REQUEST_H_

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/step.h"
#include "coordinator/adapters/served_adapter.h"

namespace quire {

// Validated by the caller, with every default already filled in.
struct GenerationRequest {
  std::string id;               // For Abort. Need not be unique.
  std::vector<int32_t> prompt;  // Not empty; shorter than max_model_len.
  // The caller draws `seed` when the user gave none. The engine overwrites
  // `choice` and `stop_tokens`.
  SamplingParams sampling;
  int32_t n = 1;
  // Cut to what the context has room for. 0 only scores the prompt.
  int32_t max_tokens = 16;
  std::vector<std::string> stop_strings;  // None empty.
  // Together with the model's EOS ids, at most kMaxStopTokens.
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;
  bool skip_special_tokens = true;
  bool include_stop_str_in_output = false;
  int64_t priority = 0;  // Lower runs sooner, under the priority policy.
  std::string cache_salt;
  // Either may be null. Virtual tokens count against max_model_len, and show
  // in nothing that the sink hears.
  AdapterPtr prompt_adapter;
  AdapterPtr lora;
  // Where latency metrics count from.
  std::chrono::steady_clock::time_point arrival =
      std::chrono::steady_clock::now();
};

enum class FinishReason : uint8_t { kNone, kStop, kLength, kAbort };

struct PromptOutput {
  int32_t cached_tokens = 0;
  // If asked for, one entry for each prompt token but the first.
  std::vector<PositionLogprobs> logprobs;
};

// What one step added to one choice.
struct ChoiceOutput {
  int32_t index = 0;
  // Up to and including the token that ended the choice, even an EOS.
  std::vector<int32_t> tokens;
  // Valid UTF-8. It lags `tokens` by an unfinished character or by what may
  // begin a stop string, so it can be empty.
  std::string text;
  std::vector<PositionLogprobs> logprobs;  // One per token, if asked for.
  FinishReason finish_reason = FinishReason::kNone;
  // With kStop, what matched. Neither is set for the model's own EOS.
  std::optional<int32_t> stop_token;
  std::optional<std::string> stop_string;
};

struct Usage {
  int32_t prompt_tokens = 0;
  int32_t cached_tokens = 0;      // Of the prompt.
  int64_t completion_tokens = 0;  // Over all choices.
};

// Receives one request's events, in order, on the engine's output thread,
// perhaps before Submit has returned. Every request shares that thread, so a
// sink must never block. It may call Submit, Cancel, Abort and Stats.
class OutputSink {
 public:
  virtual ~OutputSink() = default;

  // Once, before the first token of any choice. Not called if the request
  // ends before its prompt has been computed.
  virtual void OnPrompt(PromptOutput output) = 0;

  virtual void OnOutput(ChoiceOutput output) = 0;

  // The last event, exactly once for each accepted request. With OK, every
  // choice has had a finish reason.
  virtual void OnFinish(const absl::Status& status, const Usage& usage) = 0;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_ENGINE_REQUEST_H_
