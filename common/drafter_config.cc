#include "common/drafter_config.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "common/file.h"
#include "common/json_field.h"
#include "common/status.h"

namespace quire {
namespace {

constexpr int kMaxSize = 1 << 24;

// The places where the two formats keep their settings.
struct Settings {
  JsonField root;
  JsonField layers;
  JsonField dflash;
  bool speculators = false;

  JsonField operator[](std::string_view key) const {
    return dflash[key].Or(root[key]).Or(layers[key]);
  }
};

void RefuseUnimplemented(const Settings& settings) {
  const JsonField kind = settings.root["speculators_model_type"];
  if (kind.String("dflash") != "dflash") {
    kind.Fail(Concat(kind.Excerpt(), " is not implemented; only dflash is"));
  }
  const std::vector<JsonField> names = settings.root["architectures"].Items();
  if (!settings.speculators && !names.empty() &&
      names[0].String() != "DFlashDraftModel") {
    names[0].Fail(Concat(names[0].Excerpt(),
                         " is not implemented; only DFlashDraftModel is"));
  }
  for (const char* key : {"sample_from_anchor", "attention_sink_bias",
                          "add_swa_attention_sink_bias"}) {
    if (settings[key].Bool(false)) settings[key].Fail("is not implemented");
  }
  if (const JsonField field = settings["use_aux_hidden_state"];
      !field.Bool(true)) {
    field.Fail("cannot be turned off");
  }
  for (const char* key : {"attention_value_scale", "input_embedding_scale"}) {
    if (settings[key].Number(1) != 1) settings[key].Fail("is not implemented");
  }
  for (const char* key :
       {"conv_kernel_size", "selector_rank", "markov_rank", "projector_type"}) {
    if (settings[key].present()) settings[key].Fail("is not implemented");
  }
  // A positive scale leaves the most likely token, which is the draft, alone.
  settings["logit_scale"].PositiveNumber(1);
}

// The layers are Qwen3's, whatever family the config names.
absl::StatusOr<ModelConfig> ParseLayers(const Settings& settings) {
  nlohmann::json layers = settings.layers.value();
  layers["model_type"] = "qwen3";
  for (const char* key : {"architectures", "layer_types", "dflash_config"}) {
    layers.erase(key);
  }
  layers["use_sliding_window"] = false;
  layers["is_neox_style"] = settings["is_neox_style"].Bool(true);
  if (!settings.layers["head_dim"].present()) {
    layers["head_dim"] =
        settings.layers["hidden_size"].Integer(1, kMaxSize) /
        settings.layers["num_attention_heads"].Integer(1, kMaxSize);
  }
  QUIRE_RETURN_IF_ERROR(settings.root.status());
  return ParseModelConfig(layers.dump());
}

void ReadAttention(const Settings& settings, DrafterConfig& config) {
  std::vector<LayerConfig>& layers = config.model.layers;
  const std::vector<JsonField> types = settings.layers["layer_types"].Items();
  if (!types.empty() && types.size() != layers.size()) {
    settings.layers["layer_types"].Fail(Concat(
        "has ", types.size(), " entries for ", layers.size(), " layers"));
    return;
  }
  std::vector<bool> listed(layers.size());
  for (size_t i = 0; i < types.size(); ++i) {
    listed[i] = types[i].String() == "sliding_attention";
    if (!listed[i] && types[i].String() != "full_attention") {
      types[i].Fail(Concat(types[i].Excerpt(), " is not implemented"));
    }
  }
  const bool all_slide = settings["use_swa"].Bool(false) &&
                         std::count(listed.begin(), listed.end(), true) == 0;
  const bool sliding_is_causal =
      !settings["sliding_window_non_causal"].Bool(false);
  const JsonField causal = settings["is_causal"].Or(settings.dflash["causal"]);
  const JsonField window =
      settings["swa_window_size"].Or(settings["sliding_window"]);
  for (size_t i = 0; i < layers.size(); ++i) {
    if (listed[i] || all_slide) {
      layers[i].window = static_cast<int>(window.Integer(1, kMaxSize));
    }
    config.causal.push_back(causal.Bool(listed[i] && sliding_is_causal));
  }
}

// Spread evenly, leaving out the first layer and the last two.
std::vector<int> DefaultTaps(int target_layers, int draft_layers) {
  if (draft_layers == 1) return {target_layers / 2};
  std::vector<int> taps(draft_layers);
  for (int i = 0; i < draft_layers; ++i) {
    taps[i] = static_cast<int>(
        std::nearbyint(1 + i * (target_layers - 4.0) / (draft_layers - 1)));
  }
  return taps;
}

void ReadTaps(const Settings& settings, int target_layers,
              DrafterConfig& config) {
  // speculators names a layer's input, and z-lab its output.
  const JsonField ids =
      settings[settings.speculators ? "aux_hidden_state_layer_ids"
                                    : "target_layer_ids"];
  const int shift = settings.speculators ? 1 : 0;
  for (const JsonField& id : ids.Items()) {
    config.taps.push_back(static_cast<int>(id.Integer(shift, kMaxSize)) -
                          shift);
  }
  if (config.taps.empty()) {
    config.taps = DefaultTaps(target_layers,
                              static_cast<int>(config.model.layers.size()));
  }
  for (const int tap : config.taps) {
    if (tap < 0 || tap >= target_layers) {
      ids.Fail(Concat("reads the output of layer ", tap,
                      ", but the target has ", target_layers, " layers"));
    }
  }
}

void RequireEqual(const JsonField& field, int64_t target) {
  if (const int64_t own = field.Integer(1, kMaxSize, target); own != target) {
    field.Fail(Concat("is ", own, ", but the target's is ", target,
                      ": the drafter was made for another model"));
  }
}

}  // namespace

absl::StatusOr<DrafterConfig> ParseDrafterConfig(std::string_view json,
                                                 const ModelConfig& target) {
  QUIRE_ASSIGN_OR_RETURN(const JsonField root, JsonField::ParseObject(json));
  const JsonField nested = root["transformer_layer_config"];
  const Settings settings{.root = root,
                          .layers = nested.is_object() ? nested : root,
                          .dflash = root["dflash_config"],
                          .speculators = nested.is_object()};
  const auto target_layers = static_cast<int>(target.layers.size());
  RefuseUnimplemented(settings);
  RequireEqual(settings.layers["hidden_size"], target.hidden_size);
  RequireEqual(settings.layers["vocab_size"], target.vocab_size);
  RequireEqual(settings["target_hidden_size"], target.hidden_size);
  RequireEqual(settings["num_target_layers"], target_layers);

  DrafterConfig config;
  QUIRE_ASSIGN_OR_RETURN(config.model, ParseLayers(settings));
  ReadAttention(settings, config);
  ReadTaps(settings, target_layers, config);
  config.mask_token = static_cast<int32_t>(
      settings["mask_token_id"].Integer(0, target.vocab_size - 1));
  config.block_size =
      static_cast<int>(settings["block_size"].Integer(2, kMaxSize));
  config.draft_vocab_size =
      static_cast<int>(settings["draft_vocab_size"].Integer(
          1, target.vocab_size, target.vocab_size));
  QUIRE_RETURN_IF_ERROR(root.status());
  return config;
}

absl::StatusOr<DrafterConfig> ReadDrafterConfig(const std::string& folder,
                                                const ModelConfig& target) {
  if (PathExists(folder + "/mask_embedding.pt")) {
    return InvalidArgument(folder, ": mask_embedding.pt is not implemented");
  }
  const std::string path = folder + "/config.json";
  QUIRE_ASSIGN_OR_RETURN(const std::string json, ReadTextFile(path));
  auto config = ParseDrafterConfig(json, target);
  QUIRE_RETURN_IF_ERROR(Annotate(config.status(), path));
  return config;
}

}  // namespace quire
