// Shorthands for building and passing on absl::Status values.

#ifndef QUIRE_COMMON_STATUS_H_
#define QUIRE_COMMON_STATUS_H_

#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define QUIRE_RETURN_IF_ERROR(expression)                       \
  do {                                                          \
    if (absl::Status failure_ = (expression); !failure_.ok()) { \
      return failure_;                                          \
    }                                                           \
  } while (false)

#define QUIRE_PASTE_INNER(a, b) a##b
#define QUIRE_PASTE(a, b) QUIRE_PASTE_INNER(a, b)

// `target` may be a declaration, so it cannot take parentheses.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define QUIRE_ASSIGN_OR_RETURN(target, expression)    \
  auto QUIRE_PASTE(result_, __LINE__) = (expression); \
  if (!QUIRE_PASTE(result_, __LINE__).ok()) {         \
    return QUIRE_PASTE(result_, __LINE__).status();   \
  }                                                   \
  target = *std::move(QUIRE_PASTE(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace quire {

// Debian's Abseil has a string_view type of its own. These convert both ways.
inline absl::string_view ToAbsl(std::string_view text) {
  return {text.data(), text.size()};
}
inline std::string_view ToStd(absl::string_view text) {
  return {text.data(), text.size()};
}

// absl::StrCat that also takes std::string_view.
template <typename... Parts>
std::string Concat(const Parts&... parts) {
  const auto adapt = []<typename T>(const T& part) -> decltype(auto) {
    if constexpr (std::is_same_v<T, std::string_view>) {
      return ToAbsl(part);
    } else {
      return (part);
    }
  };
  return absl::StrCat(adapt(parts)...);
}

template <typename... Parts>
absl::Status InvalidArgument(const Parts&... parts) {
  return absl::InvalidArgumentError(Concat(parts...));
}

// Puts "context: " before the message of a failed status.
inline absl::Status Annotate(const absl::Status& status,
                             std::string_view context) {
  if (status.ok()) return status;
  return {status.code(), Concat(context, ": ", status.message())};
}

}  // namespace quire

#endif  // QUIRE_COMMON_STATUS_H_
