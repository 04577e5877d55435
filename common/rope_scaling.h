// Turns a config's RoPE dictionary into frequencies.

#ifndef QUIRE_COMMON_ROPE_SCALING_H_
#define QUIRE_COMMON_ROPE_SCALING_H_

#include "common/json_field.h"
#include "common/rope.h"

namespace quire {

// What a RoPE dictionary takes from the config around it.
struct RopeGeometry {
  double theta = 0;
  int dim = 0;            // The rotary width.
  int max_positions = 0;  // max_position_embeddings.
  int original_positions = 0;
};

struct ScaledRope {
  RopeConfig rope;
  double covered_positions = 0;
};

// `settings` may be absent. Errors are left in its document.
ScaledRope ScaleRope(const JsonField& settings, const RopeGeometry& geometry);

}  // namespace quire

#endif  // QUIRE_COMMON_ROPE_SCALING_H_
