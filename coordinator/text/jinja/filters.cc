// Jinja's filters, with transformers' own `tojson`.

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/format.h"
#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/strings.h"
#include "coordinator/text/utf8.h"

namespace quire::jinja {
namespace {

Value CallMethod(Run& run, const Value& self, std::string_view name,
                 List arguments = {}) {
  return Invoke(run, *FindMethod(self, name), self,
                {.positional = std::move(arguments)});
}

// A filter that is the string method of the same name, applied to str(self).
Value AsStringMethod(Call& call) {
  return CallMethod(call.run, ToText(call.run, call.self),
                    call.name == "trim" ? "strip" : call.name,
                    call.arguments.positional);
}

Value Replace(Call& call) {
  Run& run = call.run;
  return CallMethod(run, ToText(run, call.self), "replace",
                    {ToText(run, call[0]), ToText(run, call[1]),
                     call[2].absent() ? Value() : call[2]});
}

Value Title(Call& call) {
  const Value text = ToText(call.run, call.self);
  std::string result;
  bool starts_word = true;
  for (std::string_view rest = text.text(); !rest.empty();) {
    std::string character;
    const char32_t c = PopCodePoint(rest);
    AppendCodePoint(c, character);
    result += starts_word ? Uppercase(character) : Lowercase(character);
    starts_word = IsPythonSpace(c) || Contains("-({[<", character);
  }
  return call.run.NewString(result);
}

// A width as that many spaces, or a string as it is.
std::string Indentation(Call& call, const Value& width) {
  if (width.is_string()) return width.text();
  const Value spaces = Calculate(call.run, "*", Value::String(" "), width);
  return spaces.is_string() ? spaces.text() : "";
}

Value Indent(Call& call) {
  if (!call.self.is_string()) return call.Reject(call.self);
  const std::string margin =
      Indentation(call, call[0].given() ? call[0] : Value::Int(4));
  const Value lines =
      Iterate(call.run,
              CallMethod(call.run, call.run.NewString(call.self.text() + "\n"),
                         "splitlines"));
  std::string result;
  for (const Value& line : lines.items()) {
    const bool first = &line == lines.items().data();
    if (!first) result += '\n';
    if (first ? call[1].truthy() : line.truthy() || call[2].truthy()) {
      call.run.Append(margin, result);
    }
    result += line.text();
  }
  return call.run.NewString(result, call.self.kind());
}

Value Json(Call& call) {
  JsonStyle style{.ensure_ascii = call[0].truthy(),
                  .sort_keys = call[3].truthy()};
  if (!call[1].absent()) {
    style.indent = Indentation(call, call[1]);
    style.item_separator.pop_back();  // A line break replaces the space.
  }
  if (const Value& pair = call[2]; !pair.absent()) {
    if (!pair.is_indexable() || pair.items().size() != 2)
      return call.Reject(pair);
    style.item_separator = ToText(call.run, pair.items()[0]).text();
    style.key_separator = ToText(call.run, pair.items()[1]).text();
  }
  return ToJson(call.run, call.self, style);
}

Value Default(Call& call) {
  if (call[1].truthy() ? call.self.truthy() : call.self.defined()) {
    return call.self;
  }
  return call[0].given() ? call[0] : Value::String("");
}

template <typename T>
std::optional<T> ParseNumber(std::string_view text) {
  text = Trim(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  T number{};
  const char* end = text.data() + text.size();
  const auto result =
      std::from_chars(text.data(), text.data() + text.size(), number);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return number;
}

std::optional<double> ToNumber(Call& call) {
  if (!call.self.defined()) call.Reject(call.self);
  if (call.self.is_number()) return call.self.number();
  if (!call.self.is_string()) return std::nullopt;
  call.run.ChargeText(call.self.text().size());
  return ParseNumber<double>(call.self.text());
}

Value ToFloat(Call& call) {
  if (const auto number = ToNumber(call)) return Value::Float(*number);
  return call[0].given() ? call[0] : Value::Float(0);
}

Value ToInt(Call& call) {
  if (call.self.is_integer()) return Value::Int(call.self.integer());
  const auto number = ToNumber(call);
  if (!number || std::isnan(*number)) {
    return call[0].given() ? call[0] : Value::Int(0);
  }
  if (call.self.is_string()) {
    const auto exact = ParseNumber<int64_t>(call.self.text());
    if (exact) return Value::Int(*exact);
  }
  if (std::abs(*number) >= 0x1p63) {
    return call.run.Fail({"integers beyond 64 bits are not supported"});
  }
  return Value::Int(static_cast<int64_t>(*number));
}

Value Absolute(Call& call) {
  if (!call.self.is_number()) return call.Reject(call.self);
  return Calculate(call.run, "*", call.self,
                   Value::Int(call.self.number() < 0 ? -1 : 1));
}

Value Round(Call& call) {
  const int64_t places = call.Integer(0, 0);
  if (!call.self.is_number()) return call.Reject(call.self);
  if (places < 0 || places > 30) return call.Reject(call[0]);
  const double value = call.self.number();
  if (call[1].given() && call.Text(1) != "common") {
    const double scale = std::pow(10.0, static_cast<double>(places));
    return Value::Float((call.Text(1) == "ceil" ? std::ceil(value * scale)
                                                : std::floor(value * scale)) /
                        scale);
  }
  if (call.self.is_integer()) return Value::Int(call.self.integer());
  std::array<char, 350> digits{};
  const char* end =
      std::to_chars(digits.begin(), digits.end(), value,
                    std::chars_format::fixed, static_cast<int>(places))
          .ptr;
  return Value::Float(
      ParseNumber<double>({digits.data(), end}).value_or(value));
}

// Follows an `attribute` argument, which may be a path such as "function.name".
Value Follow(Run& run, Value item, const Value& path) {
  if (path.absent()) return item;
  if (!path.is_string()) return GetItem(run, item, path);
  if (!Contains(path.text(), ".") && !ParseNumber<int64_t>(path.text())) {
    return GetItem(run, item, path);
  }
  const Value steps =
      Iterate(run, CallMethod(run, path, "split", {Value::String(".")}));
  for (const Value& step : steps.items()) {
    const auto index = ParseNumber<int64_t>(step.text());
    item = GetItem(run, item, index ? Value::Int(*index) : step);
  }
  return item;
}

List Keys(Run& run, const List& items, const Value& path, bool case_sensitive) {
  List keys;
  for (const Value& item : items) {
    const Value key = Follow(run, item, path);
    const bool fold = key.is_string() && !case_sensitive && run.ok();
    keys.push_back(fold ? run.NewString(Lowercase(key.text())) : key);
  }
  return keys;
}

List Items(Call& call) { return Iterate(call.run, call.self).items(); }

Arguments ArgumentsFrom(const Call& call, size_t first) {
  Arguments rest = call.arguments;
  const auto begin = rest.positional.begin();
  rest.positional.erase(
      begin, begin + std::min<int64_t>(first, std::ssize(rest.positional)));
  return rest;
}

Value Join(Call& call) {
  List parts = Keys(call.run, Items(call), call[1], true);
  for (Value& part : parts) part = ToText(call.run, part);
  return CallMethod(call.run, ToText(call.run, call[0]), "join",
                    {call.run.NewList(std::move(parts))});
}

Value FirstOrLast(Call& call) {
  if (call.self.is_string()) {
    return GetItem(call.run, call.self,
                   Value::Int(call.name == "first" ? 0 : -1));
  }
  const Value all = Iterate(call.run, call.self);
  if (all.items().empty()) return Value::Undefined({});
  return call.name == "first" ? all.items().front() : all.items().back();
}

Value Reverse(Call& call) {
  if (call.self.is_string())
    return Slice(call.run, call.self, {}, {}, Value::Int(-1));
  List items = Items(call);
  std::ranges::reverse(items);
  // Jinja makes a list of what it cannot walk backwards.
  return call.run.NewList(std::move(items), call.self.is(Kind::kGenerator)
                                                ? Kind::kList
                                                : Kind::kGenerator);
}

Value Map(Call& call) {
  const Value* path = call.arguments.named.Find("attribute");
  const Value* otherwise = call.arguments.named.Find("default");
  List items = call.self.truthy() ? Items(call) : List();
  for (Value& item : items) {
    if (path == nullptr || call[0].given()) {
      item = ApplyFilter(call.run, call.Text(0), item, ArgumentsFrom(call, 1));
      continue;
    }
    item = Follow(call.run, item, *path);
    if (!item.defined() && otherwise != nullptr && !otherwise->absent()) {
      item = *otherwise;
    }
  }
  return call.run.NewList(std::move(items), Kind::kGenerator);
}

// select, reject, selectattr and rejectattr.
Value Select(Call& call) {
  const size_t test = call.name.ends_with("attr") ? 1 : 0;
  List kept;
  for (const Value& item : call.self.truthy() ? Items(call) : List()) {
    const Value subject = test == 1 ? Follow(call.run, item, call[0]) : item;
    const bool passes = call[test].given()
                            ? ApplyTest(call.run, call.Text(test), subject,
                                        ArgumentsFrom(call, test + 1))
                            : subject.truthy();
    if (passes == call.name.starts_with("select")) kept.push_back(item);
  }
  return call.run.NewList(std::move(kept), Kind::kGenerator);
}

Value Pairs(Call& call) {
  if (call.self.defined() && !call.self.is_dict())
    return call.Reject(call.self);
  const Value pairs = call.self.defined()
                          ? CallMethod(call.run, call.self, "items")
                          : call.self;
  return call.run.NewList(Iterate(call.run, pairs).items(), Kind::kGenerator);
}

Value SortItems(Call& call) {
  const List items = Items(call);
  return call.run.NewList(Sort(call.run, items,
                               Keys(call.run, items, call[2], call[1].truthy()),
                               call[0].truthy()));
}

Value SortPairs(Call& call) {
  if (!call.self.is_dict()) return call.Reject(call.self);
  const List pairs = Iterate(call.run, Pairs(call)).items();
  const Value by =
      Value::Int(call[1].given() && call.Text(1) == "value" ? 1 : 0);
  return call.run.NewList(Sort(call.run, pairs,
                               Keys(call.run, pairs, by, call[0].truthy()),
                               call[2].truthy()));
}

Value Extreme(Call& call) {
  const List items = Items(call);
  if (items.empty()) return Value::Undefined({});
  const List keys = Keys(call.run, items, call[1], call[0].truthy());
  return Sort(call.run, items, keys, call.name == "max").front();
}

Value Unique(Call& call) {
  const List items = Items(call);
  const List keys = Keys(call.run, items, call[1], call[0].truthy());
  Dict seen;
  List kept;
  for (size_t i = 0; i < items.size(); ++i) {
    if (!Dict::IsKey(keys[i])) return call.Reject(keys[i]);
    if (seen.Find(keys[i]) == nullptr) kept.push_back(items[i]);
    seen.Set(keys[i], {});
  }
  return call.run.NewList(std::move(kept), Kind::kGenerator);
}

Value Sum(Call& call) {
  Value total = call[1].given() ? call[1] : Value::Int(0);
  for (const Value& item : Keys(call.run, Items(call), call[0], true)) {
    if (call.run.ok()) total = Calculate(call.run, "+", total, item);
  }
  return total;
}

Value LengthOf(Call& call) { return Length(call.run, call.self); }
Value Escape(Call& call) { return EscapeHtml(call.run, call.self); }

constexpr auto kFilters = std::to_array<Builtin>({
    {"trim", "chars", AsStringMethod},
    {"length", "", LengthOf},
    {"count", "", LengthOf},
    {"tojson", "ensure_ascii indent separators sort_keys", Json},
    {"default", "default_value boolean", Default},
    {"d", "default_value boolean", Default},
    {"string", "", [](Call& c) { return ToText(c.run, c.self); }},
    {"safe", "",
     [](Call& c) {
       return c.run.NewString(ToText(c.run, c.self).text(), Kind::kMarkup);
     }},
    {"escape", "", Escape},
    {"e", "", Escape},
    {"lower", "", AsStringMethod},
    {"upper", "", AsStringMethod},
    {"capitalize", "", AsStringMethod},
    {"title", "", Title},
    {"replace", "old new count", Replace},
    {"indent", "width first blank", Indent},
    {"format", "*",
     [](Call& c) {
       return FormatPercent(c.run, ToText(c.run, c.self).text(),
                            c.arguments.positional);
     }},
    {"int", "default", ToInt},
    {"float", "default", ToFloat},
    {"abs", "", Absolute},
    {"round", "precision method", Round},
    {"list", "", [](Call& c) { return c.run.NewList(Items(c)); }},
    {"join", "d attribute", Join},
    {"first", "", FirstOrLast},
    {"last", "", FirstOrLast},
    {"reverse", "", Reverse},
    {"map", "*", Map},
    {"select", "*", Select},
    {"reject", "*", Select},
    {"selectattr", "*", Select},
    {"rejectattr", "*", Select},
    {"items", "", Pairs},
    {"sort", "reverse case_sensitive attribute", SortItems},
    {"dictsort", "case_sensitive by reverse", SortPairs},
    {"min", "case_sensitive attribute", Extreme},
    {"max", "case_sensitive attribute", Extreme},
    {"unique", "case_sensitive attribute", Unique},
    {"sum", "attribute start", Sum},
});

}  // namespace

const Builtin* FindFilter(std::string_view name) {
  return FindBuiltin(kFilters, name);
}

}  // namespace quire::jinja
