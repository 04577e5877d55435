#include "common/config_overrides.h"

#include <nlohmann/json.hpp>

#include "common/json_field.h"
#include "common/status.h"

namespace quire {
namespace {

using nlohmann::json;

constexpr std::array kRopeSpellings = {"rope_parameters", "rope_scaling"};
constexpr std::array kRopeGeometry = {"rope_theta", "partial_rotary_factor"};

// Moves the base and rotary width to the top level, where they survive new
// scaling settings and do not shadow an override.
void LiftRopeGeometry(json& config) {
  for (const char* spelling : kRopeSpellings) {
    if (!config.contains(spelling) || !config[spelling].is_object()) continue;
    json& rope = config[spelling];
    const auto lift = [&](json& from, const char* key, const char* to) {
      if (!from.contains(key)) return;
      config[to] = from[key];
      from.erase(key);
    };
    for (const char* key : kRopeGeometry) lift(rope, key, key);
    if (rope.contains("full_attention")) {
      lift(rope["full_attention"], "rope_theta", "rope_theta");
    }
  }
}

void Override(json& config, const json& overrides) {
  const bool new_scaling = overrides.contains("rope_parameters") ||
                           overrides.contains("rope_scaling");
  if (new_scaling || overrides.contains("rope_theta") ||
      overrides.contains("partial_rotary_factor")) {
    LiftRopeGeometry(config);
  }
  json by_layer_type = json::object();
  if (new_scaling) {
    if (config["rope_parameters"].contains("sliding_attention")) {
      by_layer_type["sliding_attention"] =
          config["rope_parameters"]["sliding_attention"];
    }
    for (const char* spelling : kRopeSpellings) config.erase(spelling);
  }
  config.update(overrides);
  if (by_layer_type.empty()) return;
  // The sliding layers keep their settings unless the override names them.
  json& rope = config["rope_parameters"];
  if (rope.contains("full_attention") || rope.contains("sliding_attention")) {
    by_layer_type.update(rope);
  } else {
    by_layer_type["full_attention"] = rope;
  }
  rope = by_layer_type;
}

}  // namespace

absl::StatusOr<std::string> ApplyConfigOverrides(std::string_view config_json,
                                                 std::string_view overrides) {
  const auto base = JsonField::ParseObject(config_json);
  QUIRE_RETURN_IF_ERROR(Annotate(base.status(), "config.json"));
  const auto changes = JsonField::ParseObject(overrides);
  QUIRE_RETURN_IF_ERROR(Annotate(changes.status(), "--hf-overrides"));

  json config = base->value();
  json flat = changes->value();
  if ((*changes)["text_config"].is_object()) {
    flat.erase("text_config");
    flat.update((*changes)["text_config"].value());
  }
  if ((*base)["text_config"].is_object()) {
    // These are read from the outer config.
    for (const char* key : {"architectures", "model_type", "eos_token_id",
                            "tie_word_embeddings", "quantization_config"}) {
      if (changes->value().contains(key)) config[key] = flat[key];
    }
    Override(config["text_config"], flat);
  } else {
    Override(config, flat);
  }
  return config.dump();
}

}  // namespace quire
