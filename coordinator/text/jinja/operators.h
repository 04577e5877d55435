// Python's operators and protocols on template values.

#ifndef QUIRE_COORDINATOR_TEXT_JINJA_OPERATORS_H_
#define QUIRE_COORDINATOR_TEXT_JINJA_OPERATORS_H_

#include <string_view>

#include "coordinator/text/jinja/run.h"
#include "coordinator/text/jinja/value.h"

namespace quire::jinja {

// `op` is one of + - * / // % ** ~.
Value Calculate(Run& run, std::string_view op, const Value& a, const Value& b);
// `op` is one of == != < <= > >= in, or "not in".
bool Compare(Run& run, std::string_view op, const Value& a, const Value& b);

// Orders `items` by their `keys`, keeping the order of ties.
List Sort(Run& run, const List& items, const List& keys, bool reverse = false);

// What a for loop would visit. The result always has items().
Value Iterate(Run& run, const Value& value);
Value Length(Run& run, const Value& value);

// `object.name` prefers a method, and `object[key]` an item.
Value GetAttribute(Run& run, const Value& object, const Value& name);
Value GetItem(Run& run, const Value& object, const Value& key);
Value Slice(Run& run, const Value& object, const Value& start,
            const Value& stop, const Value& step);

}  // namespace quire::jinja

#endif  // QUIRE_COORDINATOR_TEXT_JINJA_OPERATORS_H_
