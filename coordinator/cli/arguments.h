// Brings the many ways in which vLLM lets a flag be written to a single one.

#ifndef QUIRE_COORDINATOR_CLI_ARGUMENTS_H_
#define QUIRE_COORDINATOR_CLI_ARGUMENTS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace quire {

// A flag and the words up to the next flag.
struct Argument {
  std::string flag;  // Such as "--port". Empty for the words before any flag.
  std::vector<std::string> values;
  bool attached = false;  // The first value was written as --flag=value.
};

// Underscores in flags become hyphens, and -tp and its like their long forms.
std::vector<Argument> SplitArguments(std::span<const std::string> words);
std::vector<std::string> JoinArguments(std::span<const Argument> arguments);

// Replaces --config FILE by the settings of that YAML file which the command
// line does not give.
absl::Status ExpandConfigFile(std::vector<Argument>& arguments);

// Gathers "--flag.a.b 1" and "--flag.c x" into --flag '{"a":{"b":1},"c":"x"}'.
absl::Status MergeDottedFlags(std::vector<Argument>& arguments);

// Reads 4096, 32k (32,000), 32K (32,768), 1.5m and so on.
std::optional<int64_t> ParseCount(std::string_view text);

// The candidate most like `word`, or nothing if none is near.
std::optional<std::string> Nearest(std::string_view word,
                                   std::span<const std::string> candidates);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_CLI_ARGUMENTS_H_
