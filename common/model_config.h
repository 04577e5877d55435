// A checkpoint's config.json, reduced to what decides the computation.

#ifndef QUIRE_COMMON_MODEL_CONFIG_H_
#define QUIRE_COMMON_MODEL_CONFIG_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/activation.h"
#include "common/rope.h"

namespace quire {

struct LayerConfig {
  int window = 0;  // Keys that a query sees, its own included; 0 for all.
  RopeConfig rope;
};

// Names of a layer's norms in the checkpoint. An empty one is absent.
struct NormNames {
  std::string before_attention = "input_layernorm";
  std::string after_attention;  // On the branch, before the residual add.
  std::string before_mlp = "post_attention_layernorm";
  std::string after_mlp;
};

// Model families differ only in these values: no code outside the parser
// looks at `model_type`.
struct ModelConfig {
  std::string model_type;
  int vocab_size = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
  std::vector<LayerConfig> layers;
  int max_length = 0;  // The longest sequence that the RoPE settings cover.
  std::vector<int32_t> eos_tokens;

  Activation activation = Activation::kSilu;
  float norm_epsilon = 0;
  float norm_weight_offset = 0;  // Added to every stored norm weight.
  float embedding_scale = 1;
  float attention_scale = 0;
  bool qk_norm = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool tied_embeddings = false;

  NormNames norms;
  bool fused_gate_up = false;  // Stored as one mlp.gate_up_proj, gate first.
};

// No sequence is longer, whatever a config or a flag says.
inline constexpr int kMaxModelLength = 1 << 24;

// Refuses, by name, any architecture or setting that is not implemented.
absl::StatusOr<ModelConfig> ParseModelConfig(std::string_view json);

// Fails, listing the degrees that would work, unless the query heads divide
// evenly and the KV heads divide evenly or replicate evenly. The MLP and the
// vocabulary are padded and never prevent a split.
absl::Status CheckTensorParallelSize(const ModelConfig& config, int size);

}  // namespace quire

#endif  // QUIRE_COMMON_MODEL_CONFIG_H_
