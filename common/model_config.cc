#include "common/model_config.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_join.h"
#include "common/json_field.h"
#include "common/rope_scaling.h"
#include "common/status.h"

namespace quire {
namespace {

constexpr int kMaxWidth = 1 << 20;
constexpr int kMaxVocabulary = 1 << 24;
constexpr int kMaxHeads = 1024;
constexpr int kMaxHeadDim = 1024;
constexpr int kMaxLayers = 1024;

// Which layers slide when the config has no layer_types.
enum class Sliding : uint8_t { kNone, kAll, kUpperLayers, kAllButEveryNth };

// What a family's model code fixes, and what its config class in transformers
// assumes for a key that is left out. A default of 0 is derived from other
// keys.
struct Family {
  std::string_view model_type;
  void (*read_traits)(const JsonField& text, ModelConfig& config);
  Sliding sliding = Sliding::kNone;
  int vocab_size = 0;
  int hidden_size = 4096;
  int intermediate_size = 0;
  int num_layers = 32;
  int num_heads = 32;
  int num_kv_heads = 0;
  int head_dim = 0;
  int max_positions = 0;
  double norm_epsilon = 1e-6;
  double rotary_fraction = 1;
  bool tied_embeddings = false;
  // Sliding layers have RoPE settings of their own, and
  // max_position_embeddings already includes any scaling.
  bool local_rope = false;
};

Activation ReadActivation(const JsonField& field, std::string_view fallback) {
  const std::string name = field.String(fallback);
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") {
    return Activation::kGeluTanh;
  }
  if (name != "silu" && name != "swish") {
    field.Fail(Concat(field.Excerpt(),
                      " is not implemented; the activations "
                      "are silu and gelu_pytorch_tanh"));
  }
  return Activation::kSilu;
}

void ReadMistral(const JsonField& text, ModelConfig& config) {
  config.activation = ReadActivation(text["hidden_act"], "silu");
}

void ReadLlama(const JsonField& text, ModelConfig& config) {
  ReadMistral(text, config);
  config.qkv_bias = config.output_bias = text["attention_bias"].Bool(false);
  config.mlp_bias = text["mlp_bias"].Bool(false);
}

void ReadQwen2(const JsonField& text, ModelConfig& config) {
  ReadMistral(text, config);
  config.qkv_bias = true;
}

void ReadQwen3(const JsonField& text, ModelConfig& config) {
  ReadMistral(text, config);
  config.qkv_bias = config.output_bias = text["attention_bias"].Bool(false);
  config.qk_norm = true;
}

void ReadGlm4(const JsonField& text, ModelConfig& config) {
  ReadMistral(text, config);
  config.qkv_bias = text["attention_bias"].Bool(true);
  config.norms.after_attention = "post_self_attn_layernorm";
  config.norms.after_mlp = "post_mlp_layernorm";
  config.fused_gate_up = true;
  for (LayerConfig& layer : config.layers) layer.rope.interleaved = true;
}

void ReadGemma3(const JsonField& text, ModelConfig& config) {
  config.activation =
      ReadActivation(text["hidden_activation"], "gelu_pytorch_tanh");
  config.qkv_bias = config.output_bias = text["attention_bias"].Bool(false);
  config.qk_norm = true;
  config.norm_weight_offset = 1;
  config.embedding_scale = static_cast<float>(std::sqrt(config.hidden_size));
  config.attention_scale = static_cast<float>(
      1 / std::sqrt(text["query_pre_attn_scalar"].PositiveNumber(256)));
  config.norms.after_attention = "post_attention_layernorm";
  config.norms.before_mlp = "pre_feedforward_layernorm";
  config.norms.after_mlp = "post_feedforward_layernorm";
}

constexpr std::array<Family, 6> kFamilies = {{
    {.model_type = "llama",
     .read_traits = ReadLlama,
     .vocab_size = 32000,
     .intermediate_size = 11008,
     .max_positions = 2048},
    {.model_type = "mistral",
     .read_traits = ReadMistral,
     .sliding = Sliding::kAll,
     .vocab_size = 32000,
     .intermediate_size = 14336,
     .num_kv_heads = 8,
     .max_positions = 131072},
    {.model_type = "qwen2",
     .read_traits = ReadQwen2,
     .sliding = Sliding::kUpperLayers,
     .vocab_size = 151936,
     .intermediate_size = 22016,
     .num_kv_heads = 32,
     .max_positions = 32768},
    {.model_type = "qwen3",
     .read_traits = ReadQwen3,
     .sliding = Sliding::kUpperLayers,
     .vocab_size = 151936,
     .intermediate_size = 22016,
     .num_kv_heads = 32,
     .head_dim = 128,
     .max_positions = 32768},
    {.model_type = "glm4",
     .read_traits = ReadGlm4,
     .vocab_size = 151552,
     .intermediate_size = 13696,
     .num_layers = 40,
     .num_kv_heads = 2,
     .head_dim = 128,
     .max_positions = 131072,
     .norm_epsilon = 1.5625e-7,
     .rotary_fraction = 0.5},
    {.model_type = "gemma3_text",
     .read_traits = ReadGemma3,
     .sliding = Sliding::kAllButEveryNth,
     .vocab_size = 262208,
     .hidden_size = 2304,
     .intermediate_size = 9216,
     .num_layers = 26,
     .num_heads = 8,
     .num_kv_heads = 4,
     .head_dim = 256,
     .max_positions = 131072,
     .tied_embeddings = true,
     .local_rope = true},
}};

int ReadSize(const JsonField& field, int max, int fallback) {
  return static_cast<int>(field.Integer(1, max, fallback));
}

void RefuseUnimplemented(const JsonField& root, const JsonField& text) {
  for (const JsonField& item : root["architectures"].Items()) {
    const std::string name = item.String();
    if (name.find("For") != std::string::npos &&
        !name.ends_with("ForCausalLM") &&
        !name.ends_with("ForConditionalGeneration")) {
      item.Fail(Concat(item.Excerpt(), " does not generate text"));
    }
  }
  for (const char* key :
       {"quantization_config", "compression_config", "quantization"}) {
    const JsonField field = root[key].Or(text[key]);
    if (field.present()) {
      field.Fail("is not implemented; use a bf16, fp16 or fp32 checkpoint");
    }
  }
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping",
                          "llama_4_scaling", "dual_chunk_attention_config"}) {
    if (text[key].present()) text[key].Fail("is not implemented");
  }
  for (const char* key : {"use_bidirectional_attention", "rope_interleaved"}) {
    if (text[key].Bool(false)) text[key].Fail("is not implemented");
  }
}

void ReadShape(const JsonField& text, const Family& family,
               ModelConfig& config) {
  config.vocab_size =
      ReadSize(text["vocab_size"], kMaxVocabulary, family.vocab_size);
  config.hidden_size =
      ReadSize(text["hidden_size"], kMaxWidth, family.hidden_size);
  config.intermediate_size =
      ReadSize(text["intermediate_size"], kMaxWidth, family.intermediate_size);
  config.layers.resize(
      ReadSize(text["num_hidden_layers"], kMaxLayers, family.num_layers));
  config.num_heads =
      ReadSize(text["num_attention_heads"], kMaxHeads, family.num_heads);

  const JsonField kv_heads = text["num_key_value_heads"];
  const bool as_many = kv_heads.is_null() || family.num_kv_heads == 0;
  config.num_kv_heads = ReadSize(
      kv_heads, kMaxHeads, as_many ? config.num_heads : family.num_kv_heads);
  if (config.num_heads % config.num_kv_heads != 0) {
    kv_heads.Fail(Concat("(", config.num_kv_heads,
                         ") must divide num_attention_heads (",
                         config.num_heads, ")"));
  }
  config.head_dim =
      ReadSize(text["head_dim"], kMaxHeadDim,
               family.head_dim > 0 ? family.head_dim
                                   : config.hidden_size / config.num_heads);
  if (config.head_dim == 0 || config.head_dim % 2 != 0 ||
      config.head_dim > kMaxHeadDim) {
    text["head_dim"].Fail(Concat("(", config.head_dim,
                                 ") must be even, from 2 to ", kMaxHeadDim));
  }
}

// Returns 0 if no layer may slide.
int ReadWindow(const JsonField& text, const Family& family) {
  const bool enabled = family.sliding == Sliding::kUpperLayers
                           ? text["use_sliding_window"].Bool(false)
                           : family.sliding != Sliding::kNone;
  if (!enabled || text["sliding_window"].is_null()) return 0;
  return ReadSize(text["sliding_window"], INT32_MAX, 4096);
}

bool SlidesByDefault(const JsonField& text, const Family& family, int layer) {
  if (family.sliding == Sliding::kUpperLayers) {
    return layer >= text["max_window_layers"].Integer(0, INT32_MAX, 28);
  }
  if (family.sliding == Sliding::kAllButEveryNth) {
    return (layer + 1) %
               ReadSize(text["sliding_window_pattern"], kMaxLayers, 6) !=
           0;
  }
  return true;
}

void ReadWindows(const JsonField& text, const Family& family,
                 std::vector<LayerConfig>& layers) {
  const int window = ReadWindow(text, family);
  const std::vector<JsonField> types = text["layer_types"].Items();
  if (!types.empty() && types.size() < layers.size()) {
    text["layer_types"].Fail(Concat("has ", types.size(), " entries for ",
                                    layers.size(), " layers"));
    return;
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    if (types.empty()) {
      if (window > 0 && SlidesByDefault(text, family, static_cast<int>(i))) {
        layers[i].window = window;
      }
    } else if (const std::string type = types[i].String();
               type == "sliding_attention") {
      if (window == 0)
        types[i].Fail("slides, but the config enables no sliding_window");
      layers[i].window = window;
    } else if (type != "full_attention") {
      types[i].Fail(Concat(types[i].Excerpt(), " is not implemented"));
    }
  }
}

// A layer type's entry in a dictionary that is keyed by layer type, or else the
// whole dictionary, unless that is about the other layers.
JsonField RopeSettings(const JsonField& dictionary, bool sliding, bool local) {
  const bool keyed = dictionary["full_attention"].present() ||
                     dictionary["sliding_attention"].present();
  if (!keyed && !local) return dictionary;
  return dictionary[sliding ? "sliding_attention" : "full_attention"];
}

ScaledRope ReadRope(const JsonField& text, const Family& family, int head_dim,
                    bool sliding) {
  const bool local = sliding && family.local_rope;
  const JsonField parameters =
      RopeSettings(text["rope_parameters"], sliding, local);
  const JsonField scaling = RopeSettings(text["rope_scaling"], sliding, local);
  const JsonField& settings = scaling.Keys().empty() ? parameters : scaling;

  // transformers falls back to 10000 when rope_scaling hides rope_parameters'
  // base, which no checkpoint means.
  const JsonField theta =
      settings["rope_theta"]
          .Or(parameters["rope_theta"])
          .Or(text[local ? "rope_local_base_freq" : "rope_theta"]);
  const JsonField fraction = settings["partial_rotary_factor"]
                                 .Or(parameters["partial_rotary_factor"])
                                 .Or(text["partial_rotary_factor"]);
  const double width =
      head_dim * fraction.PositiveNumber(family.rotary_fraction);

  RopeGeometry geometry;
  geometry.theta = theta.Number(family.local_rope && !local ? 1e6 : 1e4);
  geometry.dim = static_cast<int>(std::min<double>(width, head_dim));
  geometry.max_positions = ReadSize(text["max_position_embeddings"], INT32_MAX,
                                    family.max_positions);
  geometry.original_positions =
      ReadSize(text["original_max_position_embeddings"].Or(
                   settings["original_max_position_embeddings"]),
               INT32_MAX, geometry.max_positions);
  if (geometry.theta <= 1) theta.Fail("must be above 1");
  if (width != head_dim && family.rotary_fraction == 1) {
    fraction.Fail(Concat("is not implemented for ", family.model_type));
  } else if (width > head_dim || geometry.dim == 0 || geometry.dim % 2 != 0) {
    fraction.Fail(
        Concat("must select an even number of the ", head_dim, " channels"));
  }

  ScaledRope result = ScaleRope(settings, geometry);
  result.rope.interleaved = !text["is_neox_style"]
                                 .Or(text["dflash_config"]["is_neox_style"])
                                 .Bool(true);
  if (family.local_rope) result.covered_positions = geometry.max_positions;
  return result;
}

void ReadRopes(const JsonField& text, const Family& family,
               ModelConfig& config) {
  const ScaledRope full =
      ReadRope(text, family, config.head_dim, /*sliding=*/false);
  const ScaledRope sliding =
      ReadRope(text, family, config.head_dim, /*sliding=*/true);
  // A sliding layer never sees keys far away, so the full ones set the limit.
  bool any_full = false;
  for (LayerConfig& layer : config.layers) {
    layer.rope = layer.window > 0 ? sliding.rope : full.rope;
    any_full |= layer.window == 0;
  }
  config.max_length = static_cast<int>(std::min<double>(
      (any_full ? full : sliding).covered_positions, kMaxModelLength));
}

std::vector<int32_t> ReadEosTokens(const JsonField& field) {
  std::vector<int32_t> tokens;
  if (!field.present()) return tokens;
  for (const JsonField& item :
       field.is_array() ? field.Items() : std::vector{field}) {
    // Some configs write -1 for none.
    const auto token = static_cast<int32_t>(item.Integer(-1, kMaxVocabulary));
    if (token >= 0) tokens.push_back(token);
  }
  return tokens;
}

}  // namespace

absl::StatusOr<ModelConfig> ParseModelConfig(std::string_view json) {
  QUIRE_ASSIGN_OR_RETURN(const JsonField root, JsonField::ParseObject(json));
  ModelConfig config;
  config.model_type = root["model_type"].String();
  QUIRE_RETURN_IF_ERROR(root.status());
  const bool multimodal = config.model_type == "gemma3";
  if (multimodal) config.model_type = "gemma3_text";
  const JsonField text = multimodal ? root["text_config"] : root;
  const auto* family =
      std::ranges::find(kFamilies, config.model_type, &Family::model_type);
  if (family == kFamilies.end()) {
    return InvalidArgument(
        "model_type ", root["model_type"].Excerpt(),
        " is not implemented; the types are ",
        absl::StrJoin(kFamilies, ", ",
                      [](std::string* out, const Family& known) {
                        *out += known.model_type;
                      }));
  }

  RefuseUnimplemented(root, text);
  ReadShape(text, *family, config);
  QUIRE_RETURN_IF_ERROR(root.status());
  ReadWindows(text, *family, config.layers);
  ReadRopes(text, *family, config);
  config.eos_tokens =
      ReadEosTokens(root["eos_token_id"].Or(text["eos_token_id"]));
  config.norm_epsilon = static_cast<float>(
      text["rms_norm_eps"].PositiveNumber(family->norm_epsilon));
  config.attention_scale = static_cast<float>(1 / std::sqrt(config.head_dim));
  config.tied_embeddings = root["tie_word_embeddings"]
                               .Or(text["tie_word_embeddings"])
                               .Bool(family->tied_embeddings);
  family->read_traits(text, config);
  QUIRE_RETURN_IF_ERROR(root.status());
  return config;
}

absl::Status CheckTensorParallelSize(const ModelConfig& config, int size) {
  const auto works = [&](int ranks) {
    return ranks > 0 && config.num_heads % ranks == 0 &&
           (config.num_kv_heads % ranks == 0 ||
            ranks % config.num_kv_heads == 0);
  };
  if (works(size)) return absl::OkStatus();
  std::vector<int> sizes;
  for (int ranks = 1; ranks <= config.num_heads; ++ranks) {
    if (works(ranks)) sizes.push_back(ranks);
  }
  return InvalidArgument(
      "--tensor-parallel-size ", size, " cannot split ", config.num_heads,
      " attention heads and ", config.num_kv_heads,
      " KV heads; the sizes that can are ", absl::StrJoin(sizes, ", "));
}

}  // namespace quire
