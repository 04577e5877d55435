// Reads JSON into template values.

#ifndef QUIRE_COORDINATOR_TEXT_JSON_VALUE_H_
#define QUIRE_COORDINATOR_TEXT_JSON_VALUE_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "coordinator/text/jinja/value.h"
#include "nlohmann/json_fwd.hpp"

namespace quire {

// Both refuse invalid UTF-8, and nesting deeper than jinja::kMaxNesting.
absl::StatusOr<jinja::Value> ToTemplateValue(
    const nlohmann::ordered_json& json);
// Takes time in proportion to the text, which parsing an ordered_json does not.
absl::StatusOr<jinja::Value> ParseTemplateValue(std::string_view json);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_JSON_VALUE_H_
