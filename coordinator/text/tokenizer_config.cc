#include "coordinator/text/tokenizer_config.h"

#include <filesystem>
#include <system_error>

#include "common/file.h"
#include "common/json_field.h"
#include "common/status.h"

namespace quire {
namespace {

// A token is a string, or an object that has it as `content`.
std::string TokenContent(const JsonField& token) {
  return (token.is_object() ? token["content"] : token).String();
}

void ReadSpecialTokens(const JsonField& file, TokenizerConfig& config) {
  for (const char* role : {"bos_token", "eos_token", "unk_token", "sep_token",
                           "pad_token", "cls_token", "mask_token"}) {
    if (file[role].present()) {
      config.special_tokens.try_emplace(role, TokenContent(file[role]));
    }
  }
  for (const char* key :
       {"additional_special_tokens", "extra_special_tokens"}) {
    const JsonField tokens = file[key];
    if (tokens.is_object()) {
      for (const std::string& role : tokens.Keys()) {
        config.special_tokens.try_emplace(role, TokenContent(tokens[role]));
      }
      continue;
    }
    for (const JsonField& token : tokens.Items()) {
      config.additional_special_tokens.push_back(TokenContent(token));
    }
  }
}

void ReadChatTemplates(const JsonField& file, TokenizerConfig& config) {
  const JsonField field = file["chat_template"];
  if (field.is_array()) {
    for (const JsonField& entry : field.Items()) {
      config.chat_templates.try_emplace(entry["name"].String(),
                                        entry["template"].String());
    }
  } else if (field.is_object()) {
    for (const std::string& name : field.Keys()) {
      config.chat_templates.try_emplace(name, field[name].String());
    }
  } else if (field.present()) {
    config.chat_templates.try_emplace("default", field.String());
  }
}

// Adds what `config` does not have yet, and returns the file as plain JSON.
absl::StatusOr<std::string> ReadJson(std::string_view text,
                                     TokenizerConfig& config) {
  QUIRE_ASSIGN_OR_RETURN(const JsonField file, JsonField::ParseObject(text));
  ReadSpecialTokens(file, config);
  ReadChatTemplates(file, config);
  QUIRE_RETURN_IF_ERROR(file.status());
  return file.Dump();
}

absl::StatusOr<std::string> ReadOptionalJson(const std::string& path,
                                             TokenizerConfig& config) {
  if (!PathExists(path)) return "{}";
  QUIRE_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  auto json = ReadJson(text, config);
  QUIRE_RETURN_IF_ERROR(Annotate(json.status(), path));
  return json;
}

absl::Status ReadTemplateFiles(const std::string& folder,
                               TokenizerConfig& config) {
  if (const auto path = folder + "/chat_template.jinja"; PathExists(path)) {
    QUIRE_ASSIGN_OR_RETURN(config.chat_templates["default"],
                           ReadTextFile(path));
  }
  std::error_code error;
  for (std::filesystem::directory_iterator
           entry(folder + "/additional_chat_templates", error),
       end;
       !error && entry != end; entry.increment(error)) {
    if (entry->path().extension() != ".jinja") continue;
    QUIRE_ASSIGN_OR_RETURN(config.chat_templates[entry->path().stem()],
                           ReadTextFile(entry->path()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TokenizerConfig> TokenizerConfig::Load(
    const std::string& model_folder) {
  // The first file to give a token or a template wins.
  TokenizerConfig config;
  QUIRE_RETURN_IF_ERROR(ReadTemplateFiles(model_folder, config));
  QUIRE_ASSIGN_OR_RETURN(
      config.json,
      ReadOptionalJson(model_folder + "/tokenizer_config.json", config));
  for (const char* name : {"/special_tokens_map.json", "/chat_template.json"}) {
    QUIRE_RETURN_IF_ERROR(
        ReadOptionalJson(model_folder + name, config).status());
  }
  return config;
}

absl::StatusOr<TokenizerConfig> TokenizerConfig::FromJson(
    std::string_view text) {
  TokenizerConfig config;
  QUIRE_ASSIGN_OR_RETURN(config.json, ReadJson(text, config));
  return config;
}

}  // namespace quire
