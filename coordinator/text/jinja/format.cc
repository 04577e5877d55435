#include "coordinator/text/jinja/format.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/strings.h"
#include "coordinator/text/utf8.h"

namespace quire::jinja {
namespace {

std::string FloatText(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value < 0 ? "-inf" : "inf";
  const double size = std::abs(value);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  std::array<char, 40> digits{};
  std::string text(digits.data(),
                   std::to_chars(digits.begin(), digits.end(), value,
                                 fixed ? std::chars_format::fixed
                                       : std::chars_format::scientific)
                       .ptr);
  if (fixed && !Contains(text, ".")) text += ".0";
  return text;
}

void AppendHex(std::string_view prefix, uint32_t value, unsigned digits,
               std::string& out) {
  out += prefix;
  while (digits-- > 0) out += "0123456789abcdef"[(value >> (4 * digits)) & 15U];
}

// Appends \n and the like if `c` is among `characters`.
bool AppendShortEscape(char32_t c, std::string_view characters,
                       std::string_view letters, std::string& out) {
  const size_t index =
      c < 0x80 ? characters.find(static_cast<char>(c)) : std::string_view::npos;
  if (index == std::string_view::npos) return false;
  out += {'\\', letters[index]};
  return true;
}

bool IsPrintable(char32_t c) {
  const auto category = utf8proc_category(static_cast<int32_t>(c));
  // Separators and control characters end the list of categories.
  return c == ' ' ||
         (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

std::string QuoteAsPython(std::string_view text) {
  const char quote = Contains(text, "'") && !Contains(text, "\"") ? '"' : '\'';
  std::string out(1, quote);
  while (!text.empty()) {
    const char32_t c = PopCodePoint(text);
    if (AppendShortEscape(c, "\\\n\r\t", "\\nrt", out)) continue;
    if (c == static_cast<char32_t>(quote)) out += '\\';
    if (IsPrintable(c)) {
      AppendCodePoint(c, out);
    } else if (c < 0x100) {
      AppendHex("\\x", c, 2, out);
    } else {
      AppendHex(c < 0x10000 ? "\\u" : "\\U", c, c < 0x10000 ? 4 : 8, out);
    }
  }
  return out + quote;
}

std::string QuoteAsJson(std::string_view text, bool ensure_ascii) {
  std::string out = "\"";
  while (!text.empty()) {
    const char32_t c = PopCodePoint(text);
    if (AppendShortEscape(c, "\"\\\n\r\t\b\f", "\"\\nrtbf", out)) continue;
    if (c >= ' ' && (c < 0x7F || !ensure_ascii)) {
      AppendCodePoint(c, out);
    } else if (c < 0x10000) {
      AppendHex("\\u", c, 4, out);
    } else {
      AppendHex("\\u", 0xD800 + ((c - 0x10000) >> 10U), 4, out);
      AppendHex("\\u", 0xDC00 + (c & 0x3FFU), 4, out);
    }
  }
  return out + '"';
}

void AppendRepr(Run& run, const Value& value, std::string& out) {
  if (!run.ok()) return;
  if (value.is(Kind::kMarkup)) {
    run.Append("Markup(" + QuoteAsPython(value.text()) + ")", out);
  } else if (value.is_string()) {
    run.Append(QuoteAsPython(value.text()), out);
  } else if (value.defined()) {
    AppendText(run, value, out);
  } else {
    run.Append("Undefined", out);
  }
}

void AppendSequence(Run& run, const Value& value, std::string& out) {
  const bool tuple = value.is(Kind::kTuple);
  run.Append(tuple ? "(" : "[", out);
  for (const Value& item : value.items()) {
    if (&item != value.items().data() && !run.Append(", ", out)) return;
    AppendRepr(run, item, out);
  }
  if (tuple && value.items().size() == 1) run.Append(",", out);
  run.Append(tuple ? ")" : "]", out);
}

void AppendDict(Run& run, const Dict& dict, std::string& out) {
  run.Append("{", out);
  for (const Dict::Entry& entry : dict.entries()) {
    if (&entry != dict.entries().data() && !run.Append(", ", out)) return;
    AppendRepr(run, entry.first, out);
    run.Append(": ", out);
    AppendRepr(run, entry.second, out);
  }
  run.Append("}", out);
}

std::string JsonScalar(const Value& value) {
  if (value.is(Kind::kNone)) return "null";
  if (value.is(Kind::kBool)) return value.truthy() ? "true" : "false";
  if (value.is(Kind::kInt)) return std::to_string(value.integer());
  if (std::isnan(value.number())) return "NaN";
  return ReplaceAll(FloatText(value.number()), "inf", "Infinity");
}

class JsonWriter {
 public:
  JsonWriter(Run& run, const JsonStyle& style) : run_(run), style_(style) {}

  void Write(const Value& value, int level) {
    if (!run_.ok()) return;
    if (value.is_string()) {
      Put(QuoteAsJson(value.text(), style_.ensure_ascii));
    } else if (value.is_number() || value.is(Kind::kNone)) {
      Put(JsonScalar(value));
    } else if (value.is_indexable() || value.is_dict()) {
      WriteContainer(value, level);
    } else {
      run_.Fail({"tojson cannot write ", value.Describe()});
    }
  }

  const std::string& text() const { return text_; }

 private:
  void WriteContainer(const Value& value, int level) {
    List members = Iterate(run_, value).items();
    if (value.is_dict() && style_.sort_keys)
      members = Sort(run_, members, members);
    Put(value.is_dict() ? "{" : "[");
    for (const Value& member : members) {
      if (&member != members.data()) Put(style_.item_separator);
      BreakLine(level + 1);
      if (value.is_dict()) {
        Write(member.is_string() ? member : Value::String(JsonScalar(member)),
              0);
        Put(style_.key_separator);
      }
      Write(value.is_dict() ? *value.dict().Find(member) : member, level + 1);
    }
    if (!members.empty()) BreakLine(level);
    Put(value.is_dict() ? "}" : "]");
  }

  void BreakLine(int level) {
    if (!style_.indent) return;
    Put("\n");
    while (level-- > 0) Put(*style_.indent);
  }

  void Put(std::string_view text) { run_.Append(text, text_); }

  Run& run_;
  const JsonStyle& style_;
  std::string text_;
};

}  // namespace

void AppendText(Run& run, const Value& value, std::string& out) {
  if (value.is_string()) {
    run.Append(value.text(), out);
  } else if (value.is(Kind::kNone)) {
    run.Append("None", out);
  } else if (value.is(Kind::kBool)) {
    run.Append(value.truthy() ? "True" : "False", out);
  } else if (value.is(Kind::kInt)) {
    run.Append(std::to_string(value.integer()), out);
  } else if (value.is(Kind::kFloat)) {
    run.Append(FloatText(value.number()), out);
  } else if (value.is_indexable()) {
    AppendSequence(run, value, out);
  } else if (value.is_dict()) {
    AppendDict(run, value.dict(), out);
  } else if (value.defined()) {
    // Python would print the object's address.
    run.Append("<" + value.Describe() + ">", out);
  }
}

Value ToText(Run& run, const Value& value) {
  if (value.is_string()) return value;
  std::string text;
  AppendText(run, value, text);
  return Value::String(std::move(text));
}

Value EscapeHtml(Run& run, const Value& value) {
  if (value.is(Kind::kMarkup)) return value;
  constexpr std::array<std::array<std::string_view, 2>, 5> kEntities = {
      {{"&", "&amp;"},
       {"<", "&lt;"},
       {">", "&gt;"},
       {"'", "&#39;"},
       {"\"", "&#34;"}}};
  std::string text = ToText(run, value).text();
  for (const auto& [from, to] : kEntities) text = ReplaceAll(text, from, to);
  return run.NewString(text, Kind::kMarkup);
}

Value FormatPercent(Run& run, std::string_view format, const List& arguments) {
  std::string out;
  size_t used = 0;
  for (size_t at = format.find('%'); at != std::string_view::npos && run.ok();
       at = format.find('%')) {
    run.Append(format.substr(0, at), out);
    const std::string_view code = format.substr(at, 2);
    format.remove_prefix(at + code.size());
    if (code == "%%") {
      out += '%';
      continue;
    }
    if (used == arguments.size()) return run.Fail({"too few values to format"});
    const Value& value = arguments[used++];
    if (code == "%s" ||
        ((code == "%d" || code == "%i") && value.is(Kind::kInt))) {
      AppendText(run, value, out);
    } else if (code == "%r") {
      AppendRepr(run, value, out);
    } else {
      return run.Fail({"formatting ", value.Describe(), " with '",
                       Excerpt(code), "' is not supported"});
    }
  }
  if (used < arguments.size()) return run.Fail({"too many values to format"});
  return run.NewString(out.append(format));
}

Value FormatBraces(Run& run, std::string_view format, const List& arguments,
                   const Dict& named) {
  std::string out;
  size_t next = 0;
  while (!format.empty() && run.ok()) {
    if (format.starts_with("{{") || format.starts_with("}}")) {
      run.Append(format.substr(0, 1), out);
      format.remove_prefix(2);
      continue;
    }
    if (format[0] != '{' && format[0] != '}') {
      const std::string_view plain =
          format.substr(0, format.find_first_of("{}"));
      run.Append(plain, out);
      format.remove_prefix(plain.size());
      continue;
    }
    const size_t close = format.find('}');
    if (close == 0 || close == std::string_view::npos) {
      return run.Fail({"a format string has an unmatched brace"});
    }
    const std::string_view field = format.substr(1, close - 1);
    format.remove_prefix(close + 1);
    size_t index = field.empty() ? next++ : arguments.size();
    const char* end = field.data() + field.size();
    const bool numbered =
        std::from_chars(field.data(), field.data() + field.size(), index).ptr ==
        end;
    const Value* value = numbered && index < arguments.size()
                             ? &arguments[index]
                             : named.Find(field);
    if (value == nullptr) {
      return run.Fail({"the format field '{", Excerpt(field),
                       "}' has no value or is not supported"});
    }
    AppendText(run, *value, out);
  }
  return run.NewString(out);
}

Value ToJson(Run& run, const Value& value, const JsonStyle& style) {
  JsonWriter writer(run, style);
  writer.Write(value, 0);
  return run.NewString(writer.text());
}

}  // namespace quire::jinja
