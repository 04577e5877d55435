#include "coordinator/text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <compare>
#include <numeric>

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/format.h"
#include "coordinator/text/strings.h"
#include "coordinator/text/utf8.h"

namespace quire::jinja {
namespace {

Value Mismatch(Run& run, std::string_view op, const Value& a, const Value& b) {
  return run.Fail(
      {"cannot apply '", op, "' to ", a.Describe(), " and ", b.Describe()});
}

bool PowerOverflows(int64_t base, int64_t exponent, int64_t* result) {
  for (*result = 1; exponent > 0; exponent /= 2) {
    if ((exponent % 2 == 1 && __builtin_mul_overflow(*result, base, result)) ||
        (exponent > 1 && __builtin_mul_overflow(base, base, &base))) {
      return true;
    }
  }
  return false;
}

Value CalculateIntegers(Run& run, std::string_view op, int64_t a, int64_t b) {
  int64_t result = 0;
  bool overflow = false;
  if (op == "+") {
    overflow = __builtin_add_overflow(a, b, &result);
  } else if (op == "-") {
    overflow = __builtin_sub_overflow(a, b, &result);
  } else if (op == "*" || (op == "//" && b == -1)) {
    overflow = __builtin_mul_overflow(a, b, &result);
  } else if (op == "**") {
    overflow = PowerOverflows(a, b, &result);
  } else if (b != -1) {
    const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    result = op == "//" ? (a / b) - (rounded_up ? 1 : 0)
                        : (a % b) + (rounded_up ? b : 0);
  }
  if (overflow) return run.Fail({"integers beyond 64 bits are not supported"});
  return Value::Int(result);
}

double CalculateFloats(std::string_view op, double a, double b) {
  if (op == "+") return a + b;
  if (op == "-") return a - b;
  if (op == "*") return a * b;
  if (op == "/") return a / b;
  if (op == "**") return std::pow(a, b);
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return op == "%" ? remainder : std::round((a - remainder) / b);
}

Value CalculateNumbers(Run& run, std::string_view op, const Value& a,
                       const Value& b) {
  if ((op[0] == '/' || op == "%") && !b.truthy()) {
    return run.Fail({"division by zero"});
  }
  if (a.is_integer() && b.is_integer() && op != "/" &&
      (op != "**" || b.integer() >= 0)) {
    return CalculateIntegers(run, op, a.integer(), b.integer());
  }
  return Value::Float(CalculateFloats(op, a.number(), b.number()));
}

Value JoinText(Run& run, const Value& a, const Value& b, Kind kind) {
  std::string text;
  if (a.is_string() && b.is_string()) {
    text.reserve(a.text().size() + b.text().size());
  }
  AppendText(run, a, text);
  AppendText(run, b, text);
  return Value::String(std::move(text), kind);
}

Value Add(Run& run, const Value& a, const Value& b) {
  if (a.is(Kind::kString) && b.is(Kind::kString)) {
    return JoinText(run, a, b, Kind::kString);
  }
  if (a.is_string() && b.is_string()) {
    return JoinText(run, EscapeHtml(run, a), EscapeHtml(run, b), Kind::kMarkup);
  }
  if (!a.is_indexable() || a.kind() != b.kind())
    return Mismatch(run, "+", a, b);
  List items = a.items();
  items.insert(items.end(), b.items().begin(), b.items().end());
  return run.NewList(std::move(items), a.kind());
}

Value Repeat(Run& run, const Value& value, int64_t count) {
  std::string text;
  List items;
  for (int64_t i = 0; i < count && value.truthy() && run.ok(); ++i) {
    if (value.is_string()) {
      run.Append(value.text(), text);
    } else if (run.Charge(value.items().size())) {
      items.insert(items.end(), value.items().begin(), value.items().end());
    }
  }
  return value.is_string() ? Value::String(std::move(text), value.kind())
                           : run.NewList(std::move(items), value.kind());
}

std::partial_ordering OrderNumbers(const Value& a, const Value& b) {
  if (a.is_integer() && b.is_integer()) return a.integer() <=> b.integer();
  return a.number() <=> b.number();
}

bool Equal(Run& run, const Value& a, const Value& b) {
  if (!run.Charge()) return false;
  if (a.is_number() && b.is_number()) return std::is_eq(OrderNumbers(a, b));
  if (a.is_string() && b.is_string()) {
    return a.text().size() == b.text().size() &&
           run.ChargeText(a.text().size()) && a.text() == b.text();
  }
  if (a.kind() != b.kind()) return false;
  if (a.is_indexable()) {
    return std::ranges::equal(
        a.items(), b.items(),
        [&](const Value& x, const Value& y) { return Equal(run, x, y); });
  }
  if (a.is_dict()) {
    return a.dict().entries().size() == b.dict().entries().size() &&
           std::ranges::all_of(
               a.dict().entries(), [&](const Dict::Entry& entry) {
                 const Value* other = b.dict().Find(entry.first);
                 return other != nullptr && Equal(run, entry.second, *other);
               });
  }
  if (a.is(Kind::kNamespace)) return &a.attributes() == &b.attributes();
  return a.absent();
}

std::partial_ordering Order(Run& run, const Value& a, const Value& b) {
  if (!run.Charge()) return std::partial_ordering::unordered;
  if (a.is_number() && b.is_number()) return OrderNumbers(a, b);
  if (a.is_string() && b.is_string()) {
    run.ChargeText(std::min(a.text().size(), b.text().size()));
    return a.text() <=> b.text();
  }
  if (a.is_indexable() && a.kind() == b.kind()) {
    for (size_t i = 0; i < std::min(a.items().size(), b.items().size()); ++i) {
      if (Equal(run, a.items()[i], b.items()[i])) continue;
      return Order(run, a.items()[i], b.items()[i]);
    }
    return a.items().size() <=> b.items().size();
  }
  run.Fail({"cannot order ", a.Describe(), " and ", b.Describe()});
  return std::partial_ordering::unordered;
}

bool IsIn(Run& run, const Value& item, const Value& container) {
  if (container.is_string() && item.is_string()) {
    return run.ChargeText(container.text().size()) &&
           Contains(container.text(), item.text());
  }
  if (container.is_dict() && !item.is_dict() && !item.is(Kind::kList)) {
    return container.dict().Find(item) != nullptr;
  }
  if (container.has_items()) {
    return std::ranges::any_of(container.items(), [&](const Value& member) {
      return Equal(run, member, item);
    });
  }
  if (container.defined()) Mismatch(run, "in", item, container);
  return false;
}

// Indexes a string by character.
class Characters {
 public:
  Characters(Run& run, std::string_view text) : text_(text) {
    run.ChargeText(text.size());
    if (CountCodePoints(text) == text.size()) return;
    run.Charge(text.size() / 16);
    for (size_t i = 0; i <= text.size(); ++i) {
      if (i == text.size() || !IsUtf8Continuation(text[i]))
        starts_.push_back(i);
    }
  }

  int64_t size() const {
    return starts_.empty() ? std::ssize(text_) : std::ssize(starts_) - 1;
  }
  std::string_view operator[](int64_t i) const {
    if (starts_.empty()) return text_.substr(i, 1);
    return text_.substr(starts_[i], starts_[i + 1] - starts_[i]);
  }

 private:
  std::string_view text_;
  std::vector<uint32_t> starts_;  // Empty for ASCII.
};

Value LoopAttribute(const Value& loop, const Value& name) {
  const std::string& key = name.text();
  const int64_t index = loop.integer();
  const int64_t size = std::ssize(loop.items());
  if (key == "index0") return Value::Int(index);
  if (key == "index") return Value::Int(index + 1);
  if (key == "first") return Value::Bool(index == 0);
  if (key == "last") return Value::Bool(index == size - 1);
  if (key == "length") return Value::Int(size);
  if (key == "revindex") return Value::Int(size - index);
  if (key == "revindex0") return Value::Int(size - index - 1);
  if (key == "depth") return Value::Int(1);
  if (key == "depth0") return Value::Int(0);
  if (key == "previtem" && index > 0) return loop.items()[index - 1];
  if (key == "nextitem" && index < size - 1) return loop.items()[index + 1];
  return Value::Undefined(name);
}

// The item or attribute `key` of `object`, leaving methods aside.
Value Member(Run& run, const Value& object, const Value& key) {
  if (!object.defined()) {
    return run.Fail({"cannot read '", Excerpt(ToText(run, key).text()),
                     "' from ", object.Describe()});
  }
  if (object.is_dict() || object.is(Kind::kNamespace)) {
    if (const Value* found = object.dict().Find(key)) return *found;
  } else if (object.is(Kind::kLoop) && key.is_string()) {
    return LoopAttribute(object, key);
  } else if (object.is_indexable() && key.is_integer()) {
    const int64_t size = std::ssize(object.items());
    const int64_t index = key.integer() + (key.integer() < 0 ? size : 0);
    if (index >= 0 && index < size) return object.items()[index];
  } else if (object.is_string() && key.is_integer()) {
    const Characters text(run, object.text());
    const int64_t index = key.integer() + (key.integer() < 0 ? text.size() : 0);
    if (index >= 0 && index < text.size()) return run.NewString(text[index]);
  }
  return Value::Undefined(key);
}

struct SliceIndices {
  int64_t first;
  int64_t count;
  int64_t step;
};

SliceIndices ResolveSlice(int64_t size, const Value& start, const Value& stop,
                          const Value& step) {
  const int64_t stride =
      step.absent() ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = size + low;
  const auto resolve = [&](const Value& bound, int64_t otherwise) {
    if (bound.absent()) return otherwise;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? size : 0), low,
                      high);
  };
  const int64_t first = resolve(start, stride > 0 ? low : high);
  const int64_t end = resolve(stop, stride > 0 ? high : low);
  const int64_t count = (end - first + stride - (stride > 0 ? 1 : -1)) / stride;
  return {.first = first, .count = count, .step = stride};
}

}  // namespace

Value Calculate(Run& run, std::string_view op, const Value& a, const Value& b) {
  if (op == "~") return JoinText(run, a, b, Kind::kString);
  if (a.is_number() && b.is_number()) return CalculateNumbers(run, op, a, b);
  if (op == "+") return Add(run, a, b);
  if (op == "%" && a.is_string()) {
    return FormatPercent(run, a.text(),
                         b.is(Kind::kTuple) ? b.items() : List{b});
  }
  if (op == "*" && (a.is_string() || a.is_indexable()) && b.is_integer()) {
    return Repeat(run, a, b.integer());
  }
  if (op == "*" && (b.is_string() || b.is_indexable()) && a.is_integer()) {
    return Repeat(run, b, a.integer());
  }
  return Mismatch(run, op, a, b);
}

bool Compare(Run& run, std::string_view op, const Value& a, const Value& b) {
  if (op == "==" || op == "!=") return Equal(run, a, b) == (op == "==");
  if (op == "in" || op == "not in") return IsIn(run, a, b) == (op == "in");
  const std::partial_ordering order = Order(run, a, b);
  if (std::is_eq(order)) return op.ends_with('=');
  return op[0] == '<' ? std::is_lt(order) : std::is_gt(order);
}

List Sort(Run& run, const List& items, const List& keys, bool reverse) {
  std::vector<size_t> order(items.size());
  std::iota(order.begin(), order.end(), 0);
  const auto before = [&](size_t a, size_t b) {
    return Compare(run, reverse ? ">" : "<", keys[a], keys[b]);
  };
  // Merging stays in bounds even if the keys have no consistent order.
  std::vector<size_t> merged(order.size());
  for (size_t width = 1; width < order.size(); width *= 2) {
    const auto at = [&](size_t i) {
      return order.data() + std::min(i, order.size());
    };
    for (size_t i = 0; i < order.size(); i += 2 * width) {
      std::merge(at(i), at(i + width), at(i + width), at(i + (2 * width)),
                 &merged[i], before);
    }
    order.swap(merged);
  }
  List sorted;
  sorted.reserve(items.size());
  for (const size_t index : order) sorted.push_back(items[index]);
  return sorted;
}

Value Iterate(Run& run, const Value& value) {
  List items;
  if (value.has_items()) {
    if (run.Charge(value.items().size())) return value;
  } else if (value.is_dict() && run.ok()) {
    for (const auto& [key, unused] : value.dict().entries())
      items.push_back(key);
  } else if (value.is_string()) {
    const Characters text(run, value.text());
    for (int64_t i = 0; i < text.size() && run.ok(); ++i) {
      items.push_back(run.NewString(text[i]));
    }
  } else if (value.defined()) {
    run.Fail({"cannot iterate over ", value.Describe()});
  }
  return run.NewList(std::move(items));
}

Value Length(Run& run, const Value& value) {
  if (value.is_string()) {
    run.ChargeText(value.text().size());
    return Value::Int(static_cast<int64_t>(CountCodePoints(value.text())));
  }
  if (value.is_indexable() || value.is(Kind::kLoop)) {
    return Value::Int(std::ssize(value.items()));
  }
  if (value.is_dict()) return Value::Int(std::ssize(value.dict().entries()));
  if (value.defined()) run.Fail({value.Describe(), " has no length"});
  return Value::Int(0);
}

Value GetAttribute(Run& run, const Value& object, const Value& name) {
  if (const Builtin* method = FindMethod(object, name.text())) {
    return Value::Function({.builtin = method, .self = object});
  }
  return Member(run, object, name);
}

Value GetItem(Run& run, const Value& object, const Value& key) {
  Value item = Member(run, object, key);
  if (item.defined() || !key.is_string()) return item;
  return GetAttribute(run, object, key);
}

Value Slice(Run& run, const Value& object, const Value& start,
            const Value& stop, const Value& step) {
  for (const Value* bound : {&start, &stop, &step}) {
    if (bound->given() && !bound->is_integer() && !bound->is(Kind::kNone)) {
      return run.Fail({"cannot use ", bound->Describe(), " in a slice"});
    }
  }
  if (step.is_integer() && step.integer() == 0) {
    return run.Fail({"a slice's step cannot be zero"});
  }
  if (object.is_string()) {
    const Characters text(run, object.text());
    const auto [first, count, stride] =
        ResolveSlice(text.size(), start, stop, step);
    std::string result;
    for (int64_t i = 0; i < count; ++i) result += text[first + (i * stride)];
    return run.NewString(result, object.kind());
  }
  if (!object.is_indexable())
    return run.Fail({"cannot slice ", object.Describe()});
  const auto [first, count, stride] =
      ResolveSlice(std::ssize(object.items()), start, stop, step);
  List items;
  for (int64_t i = 0; i < count; ++i) {
    items.push_back(object.items()[first + (i * stride)]);
  }
  return run.NewList(std::move(items), object.kind());
}

}  // namespace quire::jinja
