// Runs a parsed template.

#ifndef QUIRE_COORDINATOR_TEXT_JINJA_INTERPRETER_H_
#define QUIRE_COORDINATOR_TEXT_JINJA_INTERPRETER_H_

#include <string>

#include "absl/status/statusor.h"
#include "coordinator/text/jinja/run.h"
#include "coordinator/text/jinja/syntax.h"
#include "coordinator/text/jinja/value.h"

namespace quire::jinja {

// Strings in `variables` are valid UTF-8, and so is the result. Any number of
// threads may render one template.
absl::StatusOr<std::string> Render(const Node& root, Dict variables,
                                   Limits limits = {});

}  // namespace quire::jinja

#endif  // QUIRE_COORDINATOR_TEXT_JINJA_INTERPRETER_H_
