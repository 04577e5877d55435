#include "common/rope.h"

#include <cmath>
#include <cstddef>

namespace quire {

std::vector<float> BuildRopeTable(const RopeConfig& rope, int positions) {
  const size_t pairs = rope.frequencies.size();
  std::vector<float> table(2 * pairs * positions);
  for (int position = 0; position < positions; ++position) {
    float* row = table.data() + 2 * pairs * position;
    for (size_t i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(position) * rope.frequencies[i];
      row[i] = std::cos(angle) * rope.attention_factor;
      row[pairs + i] = std::sin(angle) * rope.attention_factor;
    }
  }
  return table;
}

}  // namespace quire
