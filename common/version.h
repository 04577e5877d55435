#ifndef QUIRE_COMMON_VERSION_H_
#define QUIRE_COMMON_VERSION_H_

namespace quire {

// CMakeLists.txt reads the project's version from this line.
inline constexpr char kVersion[] = "0.1.0";

}  // namespace quire

#endif  // QUIRE_COMMON_VERSION_H_
