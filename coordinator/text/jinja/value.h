// The values that templates compute with, modelled on Python's.

#ifndef QUIRE_COORDINATOR_TEXT_JINJA_VALUE_H_
#define QUIRE_COORDINATOR_TEXT_JINJA_VALUE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace quire::jinja {

class Dict;
class Value;
struct Callable;
using List = std::vector<Value>;

// Immutable and cheap to copy. Each accessor requires the matching kind.
class Value {
 public:
  enum class Kind : uint8_t {
    kUndefined,
    kNone,
    kBool,
    kInt,
    kFloat,
    kString,
    kMarkup,  // A string marked `safe`, which escapes what is added to it.
    kList,
    kTuple,
    kGenerator,  // From a filter such as `select`: always true, with no length.
    kDict,
    kNamespace,
    kLoop,
    kCallable,
  };

  Value();  // An argument that was left out; otherwise like Undefined.
  Value(const Value&);
  Value(Value&&) noexcept;
  Value& operator=(const Value&);
  Value& operator=(Value&&) noexcept;
  ~Value();

  // `name` says what was missing, if the value is later misused.
  static Value Undefined(const Value& name);
  static Value None();
  static Value Bool(bool value);
  static Value Int(int64_t value);
  static Value Float(double value);
  static Value String(std::string text, Kind kind = Kind::kString);
  static Value Sequence(List items, Kind kind = Kind::kList);
  static Value Mapping(Dict entries);
  // `attributes` belongs to the Run, so that cycles cannot leak.
  static Value Namespace(Dict* attributes);
  static Value Loop(const Value& sequence, int64_t index);
  static Value Function(Callable callable);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool defined() const { return !is(Kind::kUndefined); }
  bool given() const { return defined() || integer_ != 0; }
  bool absent() const { return !defined() || is(Kind::kNone); }
  bool is_integer() const { return is(Kind::kInt) || is(Kind::kBool); }
  bool is_number() const { return is_integer() || is(Kind::kFloat); }
  bool is_string() const { return is(Kind::kString) || is(Kind::kMarkup); }
  bool is_indexable() const { return is(Kind::kList) || is(Kind::kTuple); }
  bool has_items() const { return is_indexable() || is(Kind::kGenerator); }
  bool is_dict() const { return is(Kind::kDict); }

  int64_t integer() const { return integer_; }  // Also a loop's index.
  double number() const;
  const std::string& text() const { return As<std::string>(); }
  const List& items() const { return As<List>(); }  // Also a loop's items.
  const Dict& dict() const { return As<Dict>(); }
  Dict& attributes() const { return *static_cast<Dict*>(object_.get()); }
  const Callable& callable() const { return As<Callable>(); }

  // How deeply containers nest inside this value.
  int depth() const { return depth_; }
  bool truthy() const;
  // For messages: "a string", or "undefined 'name'".
  std::string Describe() const;

 private:
  Value(Kind kind, int64_t integer, std::shared_ptr<void> object = nullptr,
        int depth = 0);

  template <typename T>
  const T& As() const {
    return *static_cast<const T*>(object_.get());
  }

  Kind kind_ = Kind::kUndefined;
  int depth_ = 0;
  int64_t integer_ = 0;  // A float's bits, for a float.
  std::shared_ptr<void> object_;
};

using Kind = Value::Kind;

// Keeps the order of insertion. Keys are strings, numbers, booleans or none;
// no other value is ever found.
class Dict {
 public:
  using Entry = std::pair<Value, Value>;

  static bool IsKey(const Value& key);
  const Value* Find(const Value& key) const;
  const Value* Find(std::string_view key) const;
  void Set(const Value& key, Value value);
  void Set(std::string_view key, Value value);

  const std::vector<Entry>& entries() const { return entries_; }

 private:
  size_t IndexOf(std::string_view key) const;
  size_t IndexOf(const Value& key) const;

  std::vector<Entry> entries_;
  // Strings are indexed only once there are too many to scan.
  std::map<std::string_view, size_t> string_index_;
  std::map<long double, size_t> other_index_;
};

struct Builtin;
struct Node;
struct Scope;

// A built-in function, a method bound to `self`, or a macro.
struct Callable {
  const Builtin* builtin = nullptr;
  Value self;
  const Node* macro = nullptr;
  std::weak_ptr<Scope> scope;  // Where the macro was defined.
};

}  // namespace quire::jinja

#endif  // QUIRE_COORDINATOR_TEXT_JINJA_VALUE_H_
