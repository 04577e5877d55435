// Rotary position embeddings: their settings and their cos/sin tables.

#ifndef QUIRE_COMMON_ROPE_H_
#define QUIRE_COMMON_ROPE_H_

#include <cstdint>
#include <vector>

namespace quire {

// A config's RoPE settings with any scaling already applied. Layers whose
// settings compare equal share a table.
struct RopeConfig {
  // Radians per position, one for each rotated pair of channels.
  std::vector<float> frequencies;
  float attention_factor = 1;  // Scales cos and sin.
  bool interleaved = false;    // Pairs are (2i, 2i + 1), not (i, i + dim / 2).

  int dim() const { return 2 * static_cast<int>(frequencies.size()); }
  bool operator==(const RopeConfig&) const = default;
};

// Returns [positions, dim]: each row is dim / 2 cosines, then as many sines.
// Angles are float32 products, as in transformers.
std::vector<float> BuildRopeTable(const RopeConfig& rope, int positions);

}  // namespace quire

#endif  // QUIRE_COMMON_ROPE_H_
