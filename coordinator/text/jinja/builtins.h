// The filters, tests, methods and global functions that templates may call.

#ifndef QUIRE_COORDINATOR_TEXT_JINJA_BUILTINS_H_
#define QUIRE_COORDINATOR_TEXT_JINJA_BUILTINS_H_

#include <span>
#include <string>
#include <string_view>

#include "coordinator/text/jinja/run.h"
#include "coordinator/text/jinja/value.h"

namespace quire::jinja {

struct Arguments {
  List positional;
  Dict named;
};

// One use of a builtin. The typed getters fail the run on a wrong type.
struct Call {
  Run& run;
  std::string_view name;
  const Value& self;  // What is filtered or tested, or the method's object.
  Arguments arguments;

  const Value& operator[](size_t index) const;
  std::string_view Text(size_t index) const;
  int64_t Integer(size_t index, int64_t otherwise) const;
  // Fails with "'NAME' cannot take VALUE".
  Value Reject(const Value& value) const;
};

struct Builtin {
  std::string_view name;
  // The parameters' names, separated by spaces: named arguments are moved to
  // their positions. "*" passes any arguments on as they are.
  std::string_view parameters;
  Value (*function)(Call& call);
};

Value Invoke(Run& run, const Builtin& builtin, const Value& self,
             Arguments arguments);
Value ApplyFilter(Run& run, std::string_view name, const Value& self,
                  Arguments arguments);
bool ApplyTest(Run& run, std::string_view name, const Value& self,
               Arguments arguments);

// These return null for an unknown name.
const Builtin* FindBuiltin(std::span<const Builtin> table,
                           std::string_view name);
const Builtin* FindFilter(std::string_view name);
const Builtin* FindTest(std::string_view name);
const Builtin* FindGlobal(std::string_view name);
const Builtin* FindMethod(const Value& self, std::string_view name);
const Builtin* FindStringMethod(std::string_view name);

// Python's str.lower and str.upper.
std::string Lowercase(std::string_view text);
std::string Uppercase(std::string_view text);

}  // namespace quire::jinja

#endif  // QUIRE_COORDINATOR_TEXT_JINJA_BUILTINS_H_
