// The methods of Python's str. Call::self is always a string here.

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/format.h"
#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/strings.h"
#include "coordinator/text/utf8.h"

namespace quire::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

// The method's string, after charging for one pass over it.
std::string_view Self(Call& call) {
  call.run.ChargeText(call.self.text().size());
  return call.self.text();
}

Value NewText(Call& call, std::string_view text) {
  return call.run.NewString(text, call.self.kind());
}

utf8proc_category_t Category(char32_t c) {
  return utf8proc_category(static_cast<int32_t>(c));
}

bool IsCased(char32_t c) {
  return Category(c) >= UTF8PROC_CATEGORY_LU &&
         Category(c) <= UTF8PROC_CATEGORY_LT;
}
bool IsLetter(char32_t c) {
  return Category(c) >= UTF8PROC_CATEGORY_LU &&
         Category(c) <= UTF8PROC_CATEGORY_LO;
}
bool IsCaseIgnorable(char32_t c) {
  return c == '\'' || c == U'’' || c == '.' || c == ':' ||
         Category(c) == UTF8PROC_CATEGORY_MN ||
         Category(c) == UTF8PROC_CATEGORY_CF;
}
bool StartsCased(std::string_view text) {
  text = TrimStart(text, IsCaseIgnorable);
  return !text.empty() && IsCased(PopCodePoint(text));
}
bool IsDigit(char32_t c) { return Category(c) == UTF8PROC_CATEGORY_ND; }
bool IsLetterOrDigit(char32_t c) { return IsLetter(c) || IsDigit(c); }
bool IsNotSpace(char32_t c) { return !IsPythonSpace(c); }
bool IsInsideLine(char32_t c) {
  return (c < '\n' || c > '\r') && (c < 0x1C || c > 0x1E) && c != 0x85 &&
         c != 0x2028 && c != 0x2029;
}

template <CharacterTest kTest>
Value AllAre(Call& call) {
  return Value::Bool(call.self.truthy() &&
                     TrimStart(Self(call), kTest).empty());
}

Value HasOneCase(Call& call) {
  const std::string_view text = Self(call);
  const bool lower = Lowercase(text) == text;
  return Value::Bool(lower != (Uppercase(text) == text) &&
                     lower == (call.name == "islower"));
}

Value Strip(Call& call) {
  std::string_view text = Self(call);
  const bool start = call.name != "rstrip";
  const bool end = call.name != "lstrip";
  if (call[0].absent()) {
    if (start) text = TrimStart(text);
    return NewText(call, end ? TrimEnd(text) : text);
  }
  const std::string_view unwanted = call.Text(0);
  const auto is_unwanted = [&](char32_t c) {
    std::string character;
    AppendCodePoint(c, character);
    return call.run.ChargeText(unwanted.size()) &&
           Contains(unwanted, character);
  };
  for (auto rest = text;
       start && !rest.empty() && is_unwanted(PopCodePoint(rest));) {
    text = rest;
  }
  for (auto rest = text;
       end && !rest.empty() && is_unwanted(PopLastCodePoint(rest));) {
    text = rest;
  }
  return NewText(call, text);
}

Value HasAffix(Call& call) {
  const List affixes =
      call[0].is(Kind::kTuple) ? call[0].items() : List{call[0]};
  for (const Value& affix : affixes) {
    if (!affix.is_string()) return call.Reject(affix);
    if (!call.run.ChargeText(affix.text().size())) break;
    if (call.name == "startswith" ? call.self.text().starts_with(affix.text())
                                  : call.self.text().ends_with(affix.text())) {
      return Value::Bool(true);
    }
  }
  return Value::Bool(false);
}

Value RemoveAffix(Call& call) {
  std::string_view text = Self(call);
  const std::string_view affix = call.Text(0);
  if (call.name == "removeprefix") {
    if (text.starts_with(affix)) text.remove_prefix(affix.size());
  } else if (text.ends_with(affix)) {
    text.remove_suffix(affix.size());
  }
  return NewText(call, text);
}

// The methods whose names begin with "r" search from the end.
size_t Search(Call& call, std::string_view text, std::string_view needle) {
  if (call.name[0] != 'r') return Find(text, needle);
  const size_t at = text.rfind(needle);
  // rfind may compare the whole needle at each place that it passes.
  const size_t passed = text.size() - (at == kNotFound ? 0 : at);
  call.run.ChargeText(passed * (1 + (needle.size() / 64)));
  return at;
}

// Cuts the first field (for rsplit, the last) and its separator off `text`, and
// returns the field. Sets `done` if it was the only one.
std::string_view CutField(Call& call, std::string_view& text, bool& done) {
  const bool backwards = call.name == "rsplit";
  const std::string_view whole = text;
  if (call[0].absent()) {
    const std::string_view rest =
        backwards ? TrimEnd(text, IsNotSpace) : TrimStart(text, IsNotSpace);
    text = backwards ? TrimEnd(rest) : TrimStart(rest);
    done = text.empty();
    return backwards ? whole.substr(rest.size())
                     : whole.substr(0, whole.size() - rest.size());
  }
  const size_t at = Search(call, text, call.Text(0));
  done = at == kNotFound;
  if (done) return whole;
  const std::string_view head = whole.substr(0, at);
  const std::string_view tail = whole.substr(at + call.Text(0).size());
  text = backwards ? head : tail;
  return backwards ? tail : head;
}

Value Split(Call& call) {
  std::string_view text = Self(call);
  const bool backwards = call.name == "rsplit";
  bool done = false;
  if (call[0].absent()) {
    text = backwards ? TrimEnd(text) : TrimStart(text);
    done = text.empty();
  } else if (call.Text(0).empty()) {
    return call.run.Fail({"'", call.name, "' cannot take an empty separator"});
  }
  const int64_t most_cuts = call.Integer(1, -1);
  List fields;
  while (!done && std::ssize(fields) != most_cuts && call.run.ok()) {
    fields.push_back(NewText(call, CutField(call, text, done)));
  }
  if (!done) fields.push_back(NewText(call, text));
  if (backwards) std::ranges::reverse(fields);
  return call.run.NewList(std::move(fields));
}

Value SplitLines(Call& call) {
  List lines;
  for (std::string_view text = Self(call); !text.empty() && call.run.ok();) {
    std::string_view rest = TrimStart(text, IsInsideLine);
    const size_t bare = text.size() - rest.size();
    if (rest.starts_with("\r\n")) rest.remove_prefix(1);
    if (!rest.empty()) PopCodePoint(rest);
    lines.push_back(NewText(
        call,
        text.substr(0, call[0].truthy() ? text.size() - rest.size() : bare)));
    text = rest;
  }
  return call.run.NewList(std::move(lines));
}

Value Partition(Call& call) {
  const std::string_view text = Self(call);
  std::string_view separator = call.Text(0);
  size_t at = Search(call, text, separator);
  if (at == kNotFound) {
    at = call.name == "partition" ? text.size() : 0;
    separator = "";
  }
  return call.run.NewList(
      {NewText(call, text.substr(0, at)), NewText(call, separator),
       NewText(call, text.substr(at + separator.size()))},
      Kind::kTuple);
}

Value Locate(Call& call) {
  const Value part = Slice(call.run, call.self, call[1], call[2], {});
  const std::string_view needle = call.Text(0);
  if (!call.run.ok()) return {};
  const size_t at = Search(call, part.text(), needle);
  if (at == kNotFound) {
    if (call.name.ends_with("find")) return Value::Int(-1);
    return call.run.Fail({"'", call.name, "' found no such substring"});
  }
  const Value skipped = Slice(call.run, call.self, {},
                              call[1].absent() ? Value::Int(0) : call[1], {});
  return Value::Int(
      Length(call.run, skipped).integer() +
      static_cast<int64_t>(CountCodePoints(part.text().substr(0, at))));
}

Value Count(Call& call) {
  const std::string_view text = Self(call);
  const std::string_view needle = call.Text(0);
  if (needle.empty())
    return Value::Int(Length(call.run, call.self).integer() + 1);
  int64_t count = 0;
  for (size_t at = Find(text, needle); at != kNotFound;
       at = Find(text, needle, at + needle.size())) {
    ++count;
  }
  return Value::Int(count);
}

Value Replace(Call& call) {
  std::string_view text = Self(call);
  const std::string_view from = call.Text(0);
  const std::string_view to = call.Text(1);
  const int64_t most = call.Integer(2, -1);
  std::string result;
  for (int64_t count = 0; count != most && call.run.ok(); ++count) {
    size_t at = Find(text, from);
    if (from.empty() && count > 0) {  // It matches between characters.
      if (text.empty()) break;
      std::string_view rest = text;
      PopCodePoint(rest);
      at = text.size() - rest.size();
    }
    if (at == kNotFound) break;
    call.run.Append(text.substr(0, at), result);
    call.run.Append(to, result);
    text.remove_prefix(at + from.size());
  }
  return NewText(call, result.append(text));
}

Value Join(Call& call) {
  const Value parts = Iterate(call.run, call[0]);
  std::string result;
  for (const Value& part : parts.items()) {
    if (!part.is_string()) return call.Reject(part);
    if (&part != parts.items().data())
      call.run.Append(call.self.text(), result);
    call.run.Append(part.text(), result);
  }
  return NewText(call, result);
}

Value CapitalizeOrTitle(Call& call) {
  const std::string lower = Lowercase(Self(call));
  std::string result;
  bool starts_word = true;
  for (std::string_view rest = lower; !rest.empty();) {
    const char32_t c = PopCodePoint(rest);
    if (starts_word && c == U'ß') {
      result += "Ss";
    } else {
      AppendCodePoint(
          starts_word ? utf8proc_totitle(static_cast<int32_t>(c)) : c, result);
    }
    starts_word = call.name == "title" && !IsCased(c);
  }
  return NewText(call, result);
}

constexpr auto kMethods = std::to_array<Builtin>({
    {"strip", "chars", Strip},
    {"lstrip", "chars", Strip},
    {"rstrip", "chars", Strip},
    {"startswith", "prefix", HasAffix},
    {"endswith", "suffix", HasAffix},
    {"removeprefix", "prefix", RemoveAffix},
    {"removesuffix", "suffix", RemoveAffix},
    {"split", "sep maxsplit", Split},
    {"rsplit", "sep maxsplit", Split},
    {"splitlines", "keepends", SplitLines},
    {"partition", "sep", Partition},
    {"rpartition", "sep", Partition},
    {"find", "sub start end", Locate},
    {"rfind", "sub start end", Locate},
    {"index", "sub start end", Locate},
    {"rindex", "sub start end", Locate},
    {"count", "sub", Count},
    {"replace", "old new count", Replace},
    {"join", "iterable", Join},
    {"lower", "", [](Call& c) { return NewText(c, Lowercase(Self(c))); }},
    {"upper", "", [](Call& c) { return NewText(c, Uppercase(Self(c))); }},
    {"capitalize", "", CapitalizeOrTitle},
    {"title", "", CapitalizeOrTitle},
    {"isalpha", "", AllAre<IsLetter>},
    {"isalnum", "", AllAre<IsLetterOrDigit>},
    {"isdigit", "", AllAre<IsDigit>},
    {"isspace", "", AllAre<IsPythonSpace>},
    {"islower", "", HasOneCase},
    {"isupper", "", HasOneCase},
    {"format", "*",
     [](Call& c) {
       return FormatBraces(c.run, Self(c), c.arguments.positional,
                           c.arguments.named);
     }},
});

}  // namespace

const Builtin* FindStringMethod(std::string_view name) {
  return FindBuiltin(kMethods, name);
}

std::string Lowercase(std::string_view text) {
  std::string result;
  char32_t previous = 0;
  while (!text.empty()) {
    const char32_t c = PopCodePoint(text);
    if (c == U'Σ' && IsCased(previous) && !StartsCased(text)) {
      result += "ς";
    } else if (c == U'İ') {
      result += "i\u0307";
    } else {
      AppendCodePoint(utf8proc_tolower(static_cast<int32_t>(c)), result);
    }
    if (!IsCaseIgnorable(c)) previous = c;
  }
  return result;
}

std::string Uppercase(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const char32_t c = PopCodePoint(text);
    if (c == U'ß') {
      result += "SS";
    } else {
      AppendCodePoint(utf8proc_toupper(static_cast<int32_t>(c)), result);
    }
  }
  return result;
}

}  // namespace quire::jinja
