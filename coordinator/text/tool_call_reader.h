// Reads one JSON tool call from a stream of bytes.

#ifndef QUIRE_COORDINATOR_TEXT_TOOL_CALL_READER_H_
#define QUIRE_COORDINATOR_TEXT_TOOL_CALL_READER_H_

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/text/reply_parser.h"

namespace quire {

// A call is an object with a `name` and an object of `arguments` or
// `parameters`. It is given the bytes from the opening brace on.
class ToolCallReader {
 public:
  enum class Progress { kReading, kComplete, kMalformed };

  // Requires that the previous byte gave kReading.
  Progress Push(char byte);

  // After kComplete: the call, unless the object is something else.
  std::optional<ToolCall> Call(bool require_arguments) const;

 private:
  // The value of the member whose key is `key`, as it was written.
  std::string_view RawMember(std::string_view key) const;

  std::string text_;
  // Where the outer object has its braces, colons and commas.
  std::vector<size_t> delimiters_;
  int depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_TOOL_CALL_READER_H_
