// The syntax tree of a template.

#ifndef QUIRE_COORDINATOR_TEXT_JINJA_SYNTAX_H_
#define QUIRE_COORDINATOR_TEXT_JINJA_SYNTAX_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/text/jinja/value.h"

namespace quire::jinja {

struct Node {
  // Each comment lists the children; "..." repeats the last group.
  enum class Type {
    kOmitted,  // In the place of an optional child.
    // Expressions. `value` holds the constant, or the name or operator.
    kConstant,
    kName,
    kList,         // item...
    kTuple,        // item...
    kDict,         // (key, value)...
    kAttribute,    // object
    kItem,         // object, key
    kSlice,        // object, start?, stop?, step?
    kCall,         // function, argument...
    kFilter,       // subject, argument...
    kTest,         // subject, argument...
    kNamed,        // value: a named argument, or a parameter and its default?
    kSpread,       // value: the arguments that * or ** unpacks
    kNot,          // operand
    kAnd,          // left, right
    kOr,           // left, right
    kArithmetic,   // left, right
    kComparison,   // left, kNamed (operator and right)...
    kConditional,  // result, condition, alternative?
    kCapture,      // block: the text that it writes
    kMacro,        // block, kNamed (parameter)...
    // Statements. An expression as a statement writes its value.
    kBlock,  // statement...
    kScope,  // statement...: a block with variables of its own
    kIf,     // (condition, block)...
    kFor,    // target, sequence, filter?, block, else block?
    kSet,    // target, value
    kBreak,
    kContinue,
  };

  Type type = Type::kOmitted;
  int line = 0;
  int height = 1;
  Value value;
  std::vector<Node> children;

  bool present() const { return type != Type::kOmitted; }
  const std::string& name() const { return value.text(); }
  const Node& operator[](size_t index) const { return children[index]; }
};

// Errors give the line and name the construct.
absl::StatusOr<Node> Parse(std::string_view source);

}  // namespace quire::jinja

#endif  // QUIRE_COORDINATOR_TEXT_JINJA_SYNTAX_H_
