// Requests as a caller made them, in no protocol's terms: nothing is checked
// yet, and what was left out is still absent.

#ifndef QUIRE_COORDINATOR_API_REQUEST_API_REQUEST_H_
#define QUIRE_COORDINATOR_API_REQUEST_API_REQUEST_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "nlohmann/json_fwd.hpp"

namespace quire {

inline constexpr int kMaxChoices = 1024;  // Prompts times n.

using SharedJson = std::shared_ptr<const nlohmann::ordered_json>;

// In OpenAI's forms, which chat templates expect.
struct ChatPrompt {
  SharedJson messages;
  SharedJson tools;   // Null, or a list that is not empty.
  SharedJson kwargs;  // Null, or an object.
  std::optional<bool> add_generation_prompt;
  bool continue_final_message = false;
};

using Prompt = std::variant<std::string, std::vector<int32_t>, ChatPrompt>;

// The settings that generation_config.json can supply.
struct SamplingOptions {
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
  std::optional<double> frequency_penalty;
  std::optional<double> presence_penalty;
  std::optional<bool> skip_special_tokens;
};

// What the caller's protocol calls these fields, for error messages.
struct FieldNames {
  std::string_view prompt = "prompt";
  std::string_view max_tokens = "max_tokens";
  std::string_view stop = "stop";
  std::string_view logprobs = "logprobs";
  std::string_view prompt_logprobs = "prompt_logprobs";
};

struct ApiRequest {
  std::string id;              // Empty to have one made up.
  std::string model;           // Empty for the base model.
  std::string prompt_adapter;  // To go with a LoRA in `model`.
  // Each prompt gets n choices, numbered prompt by prompt.
  std::vector<Prompt> prompts;
  std::optional<bool> add_special_tokens;
  std::optional<int64_t> truncate_prompt_tokens;
  bool truncate_right = false;

  SamplingOptions sampling;
  std::optional<int64_t> seed;
  std::map<int32_t, double> logit_bias;
  int64_t n = 1;

  std::optional<int64_t> max_tokens;
  // Whether a max_tokens that the context cannot hold is cut, not refused.
  bool max_tokens_may_shrink = false;
  // The protocol's own default, which always shrinks to fit.
  std::optional<int64_t> default_max_tokens;
  int64_t min_tokens = 0;
  std::vector<std::string> stop;
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;
  bool include_stop_str_in_output = false;

  std::optional<int64_t> logprobs;
  std::optional<int64_t> prompt_logprobs;
  bool echo = false;  // The reply starts with the prompt's text.
  // Whether the reply repeats the prompt, or its logprobs, for each choice.
  bool prompt_in_each_choice = false;
  bool stream = false;
  bool parse_tool_calls = true;  // If the chat has tools.
  bool parallel_tool_calls = true;
  bool include_reasoning = true;

  int64_t priority = 0;
  std::string cache_salt;

  FieldNames names;
  std::chrono::steady_clock::time_point arrival =
      std::chrono::steady_clock::now();
};

struct TokenizeRequest {
  std::string model;
  Prompt prompt;
  std::optional<bool> add_special_tokens;
};

struct DetokenizeRequest {
  std::string model;
  std::vector<int32_t> tokens;
  bool skip_special_tokens = false;
  std::string_view tokens_field = "tokens";  // For error messages.
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_REQUEST_API_REQUEST_H_
