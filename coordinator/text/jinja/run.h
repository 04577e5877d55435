// The limits on templates, and the state of one rendering.

#ifndef QUIRE_COORDINATOR_TEXT_JINJA_RUN_H_
#define QUIRE_COORDINATOR_TEXT_JINJA_RUN_H_

#include <cstddef>
#include <cstdint>
#include <forward_list>
#include <initializer_list>
#include <string>
#include <string_view>

#include "coordinator/text/jinja/value.h"

namespace quire::jinja {

inline constexpr size_t kMaxSourceBytes = size_t{1} << 20U;
// Of blocks and brackets in the source, and of lists and dicts in the data.
inline constexpr int kMaxNesting = 100;
// Of operations in progress at once, which bounds recursion.
inline constexpr int kMaxEvaluationDepth = 500;

struct Limits {
  // A step is one operation, one item of a list or dict, or 64 bytes of text.
  int64_t steps = 20'000'000;
  // Of the output and of every other string.
  size_t text_bytes = size_t{32} << 20U;
};

// Keeps the first error. After it every charge fails, so the remaining work
// unwinds quickly and callers need not check each result.
class Run {
 public:
  explicit Run(Limits limits) : limits_(limits) {}

  bool ok() const { return error_.empty(); }
  const std::string& error() const { return error_; }
  void set_line(int line) { line_ = line; }
  // Records the joined `message`, and returns an undefined value.
  Value Fail(std::initializer_list<std::string_view> message);

  // Each returns ok().
  bool Charge(size_t steps = 1);
  bool ChargeText(size_t bytes) { return Charge(1 + (bytes / 64)); }
  bool CheckTextSize(size_t bytes);
  bool Append(std::string_view text, std::string& out);

  // These charge for the value and check it. A value that breaks a limit is
  // still of the kind asked for.
  Value NewString(std::string_view text, Kind kind = Kind::kString);
  Value NewList(List items, Kind kind = Kind::kList);
  Value NewDict(Dict entries);
  Value NewNamespace(Dict attributes);

 private:
  Value CheckDepth(Value value);

  Limits limits_;
  int64_t steps_ = 0;
  int line_ = 1;
  std::string error_;
  std::forward_list<Dict> namespaces_;
};

}  // namespace quire::jinja

#endif  // QUIRE_COORDINATOR_TEXT_JINJA_RUN_H_
