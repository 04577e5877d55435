#include "coordinator/text/jinja/value.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "coordinator/text/strings.h"

namespace quire::jinja {
namespace {

constexpr size_t kMostScannedKeys = 8;

// As in Python, 1, 1.0 and true are one key.
long double NumericKey(const Value& key) {
  if (key.is(Kind::kNone)) return std::numeric_limits<long double>::max();
  if (key.is_integer()) return static_cast<long double>(key.integer());
  return key.number();
}

}  // namespace

// Out of line, since inlining them everywhere doubles the time to compile.
Value::Value() = default;
Value::Value(const Value&) = default;
Value::Value(Value&&) noexcept = default;
Value& Value::operator=(const Value&) = default;
Value& Value::operator=(Value&&) noexcept = default;
Value::~Value() = default;

Value::Value(Kind kind, int64_t integer, std::shared_ptr<void> object,
             int depth)
    : kind_(kind),
      depth_(depth),
      integer_(integer),
      object_(std::move(object)) {}

Value Value::Undefined(const Value& name) {
  return {Kind::kUndefined, 1, name.is_string() ? name.object_ : nullptr};
}

Value Value::None() { return {Kind::kNone, 0}; }

Value Value::Bool(bool value) { return {Kind::kBool, value ? 1 : 0}; }

Value Value::Int(int64_t value) { return {Kind::kInt, value}; }

Value Value::Float(double value) {
  return {Kind::kFloat, std::bit_cast<int64_t>(value)};
}

Value Value::String(std::string text, Kind kind) {
  return {kind, 0, std::make_shared<std::string>(std::move(text))};
}

Value Value::Sequence(List items, Kind kind) {
  int depth = 0;
  for (const Value& item : items) depth = std::max(depth, item.depth_);
  return {kind, 0, std::make_shared<List>(std::move(items)), depth + 1};
}

Value Value::Mapping(Dict entries) {
  int depth = 0;
  for (const auto& [key, value] : entries.entries()) {
    depth = std::max(depth, value.depth_);
  }
  return {Kind::kDict, 0, std::make_shared<Dict>(std::move(entries)),
          depth + 1};
}

Value Value::Namespace(Dict* attributes) {
  return {Kind::kNamespace, 0,
          std::shared_ptr<void>(std::shared_ptr<void>(), attributes)};
}

Value Value::Loop(const Value& sequence, int64_t index) {
  return {Kind::kLoop, index, sequence.object_, sequence.depth_};
}

Value Value::Function(Callable callable) {
  const int depth = callable.self.depth_ + 1;
  return {Kind::kCallable, 0, std::make_shared<Callable>(std::move(callable)),
          depth};
}

double Value::number() const {
  return is(Kind::kFloat) ? std::bit_cast<double>(integer_)
                          : static_cast<double>(integer_);
}

bool Value::truthy() const {
  if (is_number()) return number() != 0;
  if (is_string()) return !text().empty();
  if (is_indexable()) return !items().empty();
  if (is_dict()) return !dict().entries().empty();
  return !absent();
}

std::string Value::Describe() const {
  // In the order of Kind.
  constexpr std::array<const char*, 14> kNames = {"an undefined value",
                                                  "none",
                                                  "a boolean",
                                                  "an integer",
                                                  "a float",
                                                  "a string",
                                                  "a string",
                                                  "a list",
                                                  "a tuple",
                                                  "a generator",
                                                  "a dict",
                                                  "a namespace",
                                                  "a loop",
                                                  "a function"};
  if (!defined() && object_ != nullptr) {
    return "undefined '" + Excerpt(text()) + "'";
  }
  return kNames[static_cast<size_t>(kind_)];
}

bool Dict::IsKey(const Value& key) {
  return key.is_string() || key.is(Kind::kNone) ||
         (key.is_number() && !std::isnan(key.number()));
}

size_t Dict::IndexOf(std::string_view key) const {
  if (entries_.size() > kMostScannedKeys) {
    const auto found = string_index_.find(key);
    return found == string_index_.end() ? entries_.size() : found->second;
  }
  const auto matches = [&](const Entry& entry) {
    return entry.first.is_string() && entry.first.text() == key;
  };
  return std::ranges::find_if(entries_, matches) - entries_.begin();
}

size_t Dict::IndexOf(const Value& key) const {
  if (key.is_string()) return IndexOf(key.text());
  if (!IsKey(key)) return entries_.size();
  const auto found = other_index_.find(NumericKey(key));
  return found == other_index_.end() ? entries_.size() : found->second;
}

const Value* Dict::Find(const Value& key) const {
  const size_t index = IndexOf(key);
  return index < entries_.size() ? &entries_[index].second : nullptr;
}

const Value* Dict::Find(std::string_view key) const {
  const size_t index = IndexOf(key);
  return index < entries_.size() ? &entries_[index].second : nullptr;
}

void Dict::Set(const Value& key, Value value) {
  if (!IsKey(key)) return;
  const size_t index = IndexOf(key);
  if (index < entries_.size()) {
    entries_[index].second = std::move(value);
    return;
  }
  entries_.emplace_back(key, std::move(value));
  if (!key.is_string()) other_index_[NumericKey(key)] = index;
  if (index < kMostScannedKeys) return;
  for (size_t i = index == kMostScannedKeys ? 0 : index; i <= index; ++i) {
    const Value& stored = entries_[i].first;
    if (stored.is_string()) string_index_[stored.text()] = i;
  }
}

void Dict::Set(std::string_view key, Value value) {
  Set(Value::String(std::string(key)), std::move(value));
}

}  // namespace quire::jinja
