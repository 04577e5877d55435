#include "coordinator/text/jinja/run.h"

#include <algorithm>
#include <utility>

namespace quire::jinja {
namespace {

// Making a string, list or dict costs more than a plain step, in memory too.
constexpr size_t kAllocationSteps = 2;

}  // namespace

Value Run::Fail(std::initializer_list<std::string_view> message) {
  if (ok()) {
    error_ = "line " + std::to_string(line_) + ": ";
    for (const std::string_view part : message) error_ += part;
  }
  return {};
}

bool Run::Charge(size_t steps) {
  if (!ok()) return false;
  steps_ += static_cast<int64_t>(std::min<size_t>(steps, limits_.steps + 1));
  if (steps_ <= limits_.steps) return true;
  Fail({"rendering takes more than ", std::to_string(limits_.steps), " steps"});
  return false;
}

bool Run::CheckTextSize(size_t bytes) {
  if (ok() && bytes > limits_.text_bytes) {
    Fail(
        {"the text grows past ", std::to_string(limits_.text_bytes), " bytes"});
  }
  return ok();
}

bool Run::Append(std::string_view text, std::string& out) {
  if (CheckTextSize(out.size() + text.size()) && ChargeText(text.size())) {
    out += text;
  }
  return ok();
}

Value Run::NewString(std::string_view text, Kind kind) {
  std::string copy;
  if (Charge(kAllocationSteps)) Append(text, copy);
  return Value::String(std::move(copy), kind);
}

Value Run::CheckDepth(Value value) {
  if (value.depth() > kMaxNesting) {
    Fail(
        {"a value is nested more than ", std::to_string(kMaxNesting), " deep"});
  }
  return value;
}

Value Run::NewList(List items, Kind kind) {
  Charge(kAllocationSteps + items.size());
  return CheckDepth(Value::Sequence(std::move(items), kind));
}

Value Run::NewDict(Dict entries) {
  Charge(kAllocationSteps * (1 + entries.entries().size()));
  return CheckDepth(Value::Mapping(std::move(entries)));
}

Value Run::NewNamespace(Dict attributes) {
  Charge(kAllocationSteps * (1 + attributes.entries().size()));
  return Value::Namespace(&namespaces_.emplace_front(std::move(attributes)));
}

}  // namespace quire::jinja
