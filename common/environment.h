#ifndef QUIRE_COMMON_ENVIRONMENT_H_
#define QUIRE_COMMON_ENVIRONMENT_H_

#include <cstdlib>
#include <initializer_list>
#include <string>

#include "absl/strings/ascii.h"

namespace quire {

// The value of the first of these variables that is set and not empty.
inline std::string GetEnv(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return "";
}

// Whether that value is 1, on, yes or true, in any case.
inline bool IsEnvOn(std::initializer_list<const char*> names) {
  const std::string value = absl::AsciiStrToLower(GetEnv(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

}  // namespace quire

#endif  // QUIRE_COMMON_ENVIRONMENT_H_
