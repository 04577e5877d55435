#ifndef QUIRE_COMMON_INTEGER_MATH_H_
#define QUIRE_COMMON_INTEGER_MATH_H_

#include <type_traits>

namespace quire {

// Both take a non-negative `value` and a positive `unit`.
template <typename T>
constexpr T CeilDiv(T value, std::type_identity_t<T> unit) {
  return (value + unit - 1) / unit;
}

template <typename T>
constexpr T RoundUp(T value, std::type_identity_t<T> unit) {
  return CeilDiv(value, unit) * unit;
}

}  // namespace quire

#endif  // QUIRE_COMMON_INTEGER_MATH_H_
