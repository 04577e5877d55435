// Writes values as Python would.

#ifndef QUIRE_COORDINATOR_TEXT_JINJA_FORMAT_H_
#define QUIRE_COORDINATOR_TEXT_JINJA_FORMAT_H_

#include <optional>
#include <string>
#include <string_view>

#include "coordinator/text/jinja/run.h"
#include "coordinator/text/jinja/value.h"

namespace quire::jinja {

// str(value).
void AppendText(Run& run, const Value& value, std::string& out);
Value ToText(Run& run, const Value& value);

// markupsafe.escape(value).
Value EscapeHtml(Run& run, const Value& value);

// `format % arguments`, for %s, %r, %d, %i and %%.
Value FormatPercent(Run& run, std::string_view format, const List& arguments);
// format.format(*arguments, **named), for {}, {0} and {name}.
Value FormatBraces(Run& run, std::string_view format, const List& arguments,
                   const Dict& named);

struct JsonStyle {
  bool ensure_ascii = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
  bool sort_keys = false;
};

// json.dumps(value).
Value ToJson(Run& run, const Value& value, const JsonStyle& style);

}  // namespace quire::jinja

#endif  // QUIRE_COORDINATOR_TEXT_JINJA_FORMAT_H_
