// The small files that accompany tokenizer.json.

#ifndef QUIRE_COORDINATOR_TEXT_TOKENIZER_CONFIG_H_
#define QUIRE_COORDINATOR_TEXT_TOKENIZER_CONFIG_H_

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace quire {

struct TokenizerConfig {
  // Reads tokenizer_config.json, special_tokens_map.json, chat_template.jinja,
  // chat_template.json and additional_chat_templates/. Each may be absent.
  static absl::StatusOr<TokenizerConfig> Load(const std::string& model_folder);
  // From the text of a tokenizer_config.json alone.
  static absl::StatusOr<TokenizerConfig> FromJson(std::string_view text);

  // tokenizer_config.json as one valid JSON object, for /tokenizer_info.
  std::string json = "{}";
  // Spellings by role: "bos_token", "eos_token", "pad_token" and so on.
  std::map<std::string, std::string, std::less<>> special_tokens;
  std::vector<std::string> additional_special_tokens;
  // Jinja sources by name. A model's only template is named "default".
  std::map<std::string, std::string, std::less<>> chat_templates;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_TOKENIZER_CONFIG_H_
