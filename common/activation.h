#ifndef QUIRE_COMMON_ACTIVATION_H_
#define QUIRE_COMMON_ACTIVATION_H_

#include <cstdint>

namespace quire {

// The function on the gate of a gated MLP.
enum class Activation : uint8_t { kSilu, kGeluTanh };

}  // namespace quire

#endif  // QUIRE_COMMON_ACTIVATION_H_
