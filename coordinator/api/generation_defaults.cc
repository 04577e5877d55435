#include "coordinator/api/generation_defaults.h"

#include <string>
#include <string_view>

#include "common/file.h"
#include "common/status.h"
#include "coordinator/api/request/request_fields.h"
#include "coordinator/api/validation.h"
#include "nlohmann/json.hpp"

namespace quire {
namespace {

std::string ConfigPath(const std::string& folder) {
  return folder + "/generation_config.json";
}

// Lays the settings of one document over `defaults`.
absl::Status Overlay(std::string_view text, std::string_view source,
                     bool from_operator, GenerationDefaults& defaults) {
  QUIRE_ASSIGN_OR_RETURN(Json object, ParseJsonObject(text, source));
  RequestFields fields(object);
  ReadSamplingOptions(fields, defaults.sampling);
  if (fields.Find("max_new_tokens") != nullptr) {
    fields.Read("max_new_tokens", defaults.max_tokens);
    defaults.max_tokens_is_cap = from_operator;
    if (*defaults.max_tokens < 1) {
      fields.Fail("max_new_tokens", "must be at least 1");
    }
  }
  if (Json* eos = fields.Find("eos_token_id")) {
    if (!eos->is_array()) *eos = Json::array({*eos});
    std::vector<int32_t> ids;
    fields.Read("eos_token_id", ids);
    defaults.eos_tokens.insert(defaults.eos_tokens.end(), ids.begin(),
                               ids.end());
  }
  return Annotate(fields.status(), source);
}

absl::Status OverlayFile(const std::string& path, bool from_operator,
                         GenerationDefaults& defaults) {
  QUIRE_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  return Overlay(text, path, from_operator, defaults);
}

}  // namespace

absl::StatusOr<GenerationDefaults> GenerationDefaults::Load(
    const FrontendOptions& options) {
  GenerationDefaults defaults;
  if (const std::string own = ConfigPath(options.model_dir); PathExists(own)) {
    QUIRE_RETURN_IF_ERROR(OverlayFile(own, /*from_operator=*/false, defaults));
  }
  if (options.generation_config != "auto") {
    defaults.sampling = {};
    defaults.max_tokens.reset();
    if (options.generation_config != "vllm") {
      QUIRE_RETURN_IF_ERROR(
          Annotate(OverlayFile(ConfigPath(options.generation_config),
                               /*from_operator=*/true, defaults),
                   "--generation-config"));
    }
  }
  if (!options.override_generation_config.empty()) {
    QUIRE_RETURN_IF_ERROR(Overlay(options.override_generation_config,
                                  "--override-generation-config",
                                  /*from_operator=*/true, defaults));
  }
  QUIRE_RETURN_IF_ERROR(
      Annotate(ResolveSampling({}, defaults.sampling).status(),
               "bad default in the generation config (replace it with "
               "--override-generation-config)"));
  return defaults;
}

}  // namespace quire
