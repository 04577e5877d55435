// Calling conventions, tests, global functions, and methods of containers.

#include "coordinator/text/jinja/builtins.h"

#include <algorithm>
#include <array>
#include <ctime>
#include <utility>

#include "coordinator/text/jinja/format.h"
#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/strings.h"
#include "coordinator/text/utf8.h"

namespace quire::jinja {
namespace {

template <Kind kKind>
Value IsKind(Call& call) {
  return Value::Bool(call.self.is(kKind));
}

template <bool kWanted>
Value IsBoolean(Call& call) {
  return Value::Bool(call.self.is(Kind::kBool) &&
                     call.self.truthy() == kWanted);
}

bool IsSequence(const Value& value) {
  return value.is_string() || value.is_indexable() || value.is_dict() ||
         !value.defined();
}

Value HasRemainder(Call& call, const Value& divisor, int64_t remainder) {
  return Value::Bool(Compare(call.run,
                             "==", Calculate(call.run, "%", call.self, divisor),
                             Value::Int(remainder)));
}

Value TestComparison(Call& call) {
  constexpr std::array<std::array<std::string_view, 2>, 9> kWords = {
      {{"eq", "=="},
       {"equalto", "=="},
       {"ne", "!="},
       {"lt", "<"},
       {"lessthan", "<"},
       {"le", "<="},
       {"gt", ">"},
       {"greaterthan", ">"},
       {"ge", ">="}}};
  std::string_view op = call.name;
  for (const auto& [word, symbol] : kWords) {
    if (word == call.name) op = symbol;
  }
  return Value::Bool(Compare(call.run, op, call.self, call[0]));
}

Value TestCase(Call& call) {
  const Value text = ToText(call.run, call.self);
  return Invoke(call.run,
                *FindStringMethod(call.name == "lower" ? "islower" : "isupper"),
                text, {});
}

constexpr auto kTests = std::to_array<Builtin>({
    {"defined", "", [](Call& c) { return Value::Bool(c.self.defined()); }},
    {"undefined", "", IsKind<Kind::kUndefined>},
    {"none", "", IsKind<Kind::kNone>},
    {"string", "", [](Call& c) { return Value::Bool(c.self.is_string()); }},
    {"mapping", "", IsKind<Kind::kDict>},
    {"boolean", "", IsKind<Kind::kBool>},
    {"integer", "", IsKind<Kind::kInt>},
    {"float", "", IsKind<Kind::kFloat>},
    {"escaped", "", IsKind<Kind::kMarkup>},
    {"callable", "",
     [](Call& c) {
       return Value::Bool(c.self.is(Kind::kCallable) || !c.self.defined());
     }},
    {"true", "", IsBoolean<true>},
    {"false", "", IsBoolean<false>},
    {"number", "", [](Call& c) { return Value::Bool(c.self.is_number()); }},
    {"sequence", "", [](Call& c) { return Value::Bool(IsSequence(c.self)); }},
    {"iterable", "",
     [](Call& c) {
       return Value::Bool(IsSequence(c.self) || c.self.has_items());
     }},
    {"odd", "", [](Call& c) { return HasRemainder(c, Value::Int(2), 1); }},
    {"even", "", [](Call& c) { return HasRemainder(c, Value::Int(2), 0); }},
    {"divisibleby", "num", [](Call& c) { return HasRemainder(c, c[0], 0); }},
    {"lower", "", TestCase},
    {"upper", "", TestCase},
    {"sameas", "other",
     [](Call& c) {
       return Value::Bool(c.self.kind() == c[0].kind() &&
                          Compare(c.run, "==", c.self, c[0]));
     }},
    {"in", "seq", TestComparison},
    {"==", "b", TestComparison},
    {"eq", "b", TestComparison},
    {"equalto", "b", TestComparison},
    {"!=", "b", TestComparison},
    {"ne", "b", TestComparison},
    {"<", "b", TestComparison},
    {"lt", "b", TestComparison},
    {"lessthan", "b", TestComparison},
    {"<=", "b", TestComparison},
    {"le", "b", TestComparison},
    {">", "b", TestComparison},
    {"gt", "b", TestComparison},
    {"greaterthan", "b", TestComparison},
    {">=", "b", TestComparison},
    {"ge", "b", TestComparison},
});

Value Range(Call& call) {
  constexpr size_t kMaxItems = 100'000;  // As in Jinja's sandbox.
  const bool has_start = call[1].given();
  const int64_t stop = call.Integer(has_start ? 1 : 0, 0);
  const int64_t step = call.Integer(2, 1);
  if (step == 0) return call.run.Fail({"range's step cannot be zero"});
  List items;
  for (int64_t i = has_start ? call.Integer(0, 0) : 0;
       step > 0 ? i < stop : i > stop;) {
    if (items.size() == kMaxItems) {
      return call.run.Fail({"range has more than 100000 items"});
    }
    items.push_back(Value::Int(i));
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return call.run.NewList(std::move(items));
}

// The entries of dict(source, **named).
Dict CollectEntries(Call& call) {
  Dict entries;
  if (call[0].is_dict()) {
    entries = call[0].dict();
  } else {
    const Value pairs = Iterate(call.run, call[0]);
    for (const Value& pair : pairs.items()) {
      if (pair.is_indexable() && pair.items().size() == 2 &&
          Dict::IsKey(pair.items()[0])) {
        entries.Set(pair.items()[0], pair.items()[1]);
      } else {
        call.Reject(pair);
      }
    }
  }
  for (const auto& [key, value] : call.arguments.named.entries()) {
    entries.Set(key, value);
  }
  return entries;
}

Value FormatNow(Call& call) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 1024> text{};
  const size_t size = std::strftime(text.data(), text.size(),
                                    std::string(call.Text(0)).c_str(), &local);
  return call.run.NewString(RepairUtf8({text.data(), size}));
}

constexpr auto kGlobals = std::to_array<Builtin>({
    {"range", "start stop step", Range},
    {"dict", "*", [](Call& c) { return c.run.NewDict(CollectEntries(c)); }},
    {"namespace", "*",
     [](Call& c) { return c.run.NewNamespace(CollectEntries(c)); }},
    {"strftime_now", "format", FormatNow},
    {"raise_exception", "message",
     [](Call& c) { return c.run.Fail({Excerpt(ToText(c.run, c[0]).text())}); }},
});

Value DictView(Call& call) {
  List items;
  for (const auto& [key, value] : call.self.dict().entries()) {
    if (call.name == "items") {
      items.push_back(call.run.NewList({key, value}, Kind::kTuple));
    } else {
      items.push_back(call.name == "keys" ? key : value);
    }
  }
  return call.run.NewList(std::move(items));
}

Value DictGet(Call& call) {
  if (const Value* found = call.self.dict().Find(call[0])) return *found;
  return call[1].given() ? call[1] : Value::None();
}

Value Copy(Call& call) { return call.self; }

constexpr auto kDictMethods = std::to_array<Builtin>({
    {"get", "key default", DictGet},
    {"items", "", DictView},
    {"keys", "", DictView},
    {"values", "", DictView},
    {"copy", "", Copy},
});

Value IndexOrCount(Call& call) {
  int64_t count = 0;
  for (int64_t i = 0; i < std::ssize(call.self.items()) && call.run.ok(); ++i) {
    if (!Compare(call.run, "==", call.self.items()[i], call[0])) continue;
    if (call.name == "index") return Value::Int(i);
    ++count;
  }
  if (call.name == "index")
    return call.run.Fail({"'index' found no such item"});
  return Value::Int(count);
}

constexpr auto kListMethods = std::to_array<Builtin>({
    {"index", "value", IndexOrCount},
    {"count", "value", IndexOrCount},
    {"copy", "", Copy},
});

Value Cycle(Call& call) {
  const size_t count = call.arguments.positional.size();
  if (count == 0) return call.run.Fail({"'cycle' needs a value"});
  return call[call.self.integer() % count];
}

constexpr auto kLoopMethods = std::to_array<Builtin>({{"cycle", "*", Cycle}});

// Moves the named arguments to their positions.
void Bind(const Builtin& builtin, Call& call) {
  Arguments& arguments = call.arguments;
  size_t count = 0;
  size_t bound = 0;
  for (std::string_view rest = builtin.parameters; !rest.empty(); ++count) {
    const std::string_view parameter = rest.substr(0, rest.find(' '));
    rest.remove_prefix(std::min(rest.size(), parameter.size() + 1));
    const Value* value = arguments.named.Find(parameter);
    if (value == nullptr || count < arguments.positional.size()) continue;
    arguments.positional.resize(count);
    arguments.positional.push_back(*value);
    ++bound;
  }
  if (arguments.positional.size() > count ||
      bound < arguments.named.entries().size()) {
    call.run.Fail({"'", builtin.name, "' takes only the arguments (",
                   builtin.parameters, ")"});
  }
}

}  // namespace

const Value& Call::operator[](size_t index) const {
  static const Value left_out;
  return index < arguments.positional.size() ? arguments.positional[index]
                                             : left_out;
}

std::string_view Call::Text(size_t index) const {
  const Value& value = (*this)[index];
  if (value.is_string()) return value.text();
  Reject(value);
  return "";
}

int64_t Call::Integer(size_t index, int64_t otherwise) const {
  const Value& value = (*this)[index];
  if (value.is_integer()) return value.integer();
  if (value.given()) Reject(value);
  return otherwise;
}

Value Call::Reject(const Value& value) const {
  return run.Fail({"'", name, "' cannot take ", value.Describe()});
}

Value Invoke(Run& run, const Builtin& builtin, const Value& self,
             Arguments arguments) {
  Call call{.run = run,
            .name = builtin.name,
            .self = self,
            .arguments = std::move(arguments)};
  if (builtin.parameters != "*") Bind(builtin, call);
  return run.Charge() ? builtin.function(call) : Value();
}

Value ApplyFilter(Run& run, std::string_view name, const Value& self,
                  Arguments arguments) {
  const Builtin* filter = FindFilter(name);
  if (filter == nullptr) {
    return run.Fail({"the filter '", Excerpt(name), "' is not supported"});
  }
  return Invoke(run, *filter, self, std::move(arguments));
}

bool ApplyTest(Run& run, std::string_view name, const Value& self,
               Arguments arguments) {
  const Builtin* test = FindTest(name);
  if (test == nullptr) {
    run.Fail({"the test '", Excerpt(name), "' is not supported"});
    return false;
  }
  return Invoke(run, *test, self, std::move(arguments)).truthy();
}

const Builtin* FindBuiltin(std::span<const Builtin> table,
                           std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : &*found;
}

const Builtin* FindTest(std::string_view name) {
  return FindBuiltin(kTests, name);
}

const Builtin* FindGlobal(std::string_view name) {
  return FindBuiltin(kGlobals, name);
}

const Builtin* FindMethod(const Value& self, std::string_view name) {
  if (self.is_string()) return FindStringMethod(name);
  if (self.is_dict()) return FindBuiltin(kDictMethods, name);
  if (self.is_indexable()) return FindBuiltin(kListMethods, name);
  return self.is(Kind::kLoop) ? FindBuiltin(kLoopMethods, name) : nullptr;
}

}  // namespace quire::jinja
