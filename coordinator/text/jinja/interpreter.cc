#include "coordinator/text/jinja/interpreter.h"

#include <algorithm>
#include <memory>
#include <span>
#include <utility>

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/format.h"
#include "coordinator/text/jinja/operators.h"

namespace quire::jinja {

struct Scope {
  Dict variables;
  std::shared_ptr<Scope> parent;
};

namespace {

using Type = Node::Type;

enum class Flow { kNext, kBreak, kContinue };

class Interpreter {
 public:
  Interpreter(Run& run, Dict variables)
      : run_(run), root_(std::make_shared<Scope>()), scope_(root_) {
    root_->variables = std::move(variables);
  }

  Flow Execute(const Node& node, std::string& out) {
    const Frame frame(*this);
    if (!run_.Charge()) return Flow::kBreak;
    switch (node.type) {
      case Type::kBlock:
        return ExecuteChildren(node, out);
      case Type::kScope: {
        const InnerScope inner(*this, scope_);
        return ExecuteChildren(node, out);
      }
      case Type::kIf:
        return ExecuteIf(node, out);
      case Type::kFor:
        return ExecuteFor(node, out);
      case Type::kSet:
        Assign(node[0], Evaluate(node[1]));
        return Flow::kNext;
      case Type::kBreak:
        return Flow::kBreak;
      case Type::kContinue:
        return Flow::kContinue;
      default:
        AppendText(run_, Evaluate(node), out);
        return Flow::kNext;
    }
  }

 private:
  // Counts one level of recursion while it lives.
  class Frame {
   public:
    explicit Frame(Interpreter& owner) : owner_(owner) {
      if (++owner.depth_ > kMaxEvaluationDepth) {
        owner.run_.Fail({"recursion is deeper than ",
                         std::to_string(kMaxEvaluationDepth), " operations"});
      }
    }
    ~Frame() { --owner_.depth_; }

   private:
    Interpreter& owner_;
  };

  // Assignments go to a fresh scope below `parent` while it lives.
  class InnerScope {
   public:
    InnerScope(Interpreter& owner, std::shared_ptr<Scope> parent)
        : owner_(owner),
          outer_(std::exchange(owner.scope_, std::make_shared<Scope>())) {
      owner.scope_->parent = std::move(parent);
    }
    ~InnerScope() { owner_.scope_ = std::move(outer_); }

   private:
    Interpreter& owner_;
    std::shared_ptr<Scope> outer_;
  };

  Flow ExecuteChildren(const Node& node, std::string& out) {
    for (const Node& child : node.children) {
      if (const Flow flow = Execute(child, out); flow != Flow::kNext)
        return flow;
    }
    return Flow::kNext;
  }

  Flow ExecuteIf(const Node& node, std::string& out) {
    for (size_t i = 0; i < node.children.size(); i += 2) {
      if (!node[i].present() || Evaluate(node[i]).truthy()) {
        return Execute(node[i + 1], out);
      }
    }
    return Flow::kNext;
  }

  Value LoopItems(const Node& loop) {
    Value all = Iterate(run_, Evaluate(loop[1]));
    if (!loop[2].present()) return all;
    const InnerScope inner(*this, scope_);
    List kept;
    for (const Value& item : all.items()) {
      Assign(loop[0], item);
      if (Evaluate(loop[2]).truthy()) kept.push_back(item);
    }
    return run_.NewList(std::move(kept));
  }

  Flow ExecuteFor(const Node& node, std::string& out) {
    const Value sequence = LoopItems(node);
    // Jinja runs the else block unless some pass reaches the end of the body.
    bool completed_a_pass = false;
    for (int64_t i = 0; i < std::ssize(sequence.items()); ++i) {
      const InnerScope inner(*this, scope_);
      scope_->variables.Set(loop_name_, Value::Loop(sequence, i));
      Assign(node[0], sequence.items()[i]);
      const Flow flow = Execute(node[3], out);
      if (flow == Flow::kBreak) break;
      completed_a_pass |= flow == Flow::kNext;
    }
    if (completed_a_pass || !node[4].present()) return Flow::kNext;
    const InnerScope inner(*this, scope_);
    return Execute(node[4], out);
  }

  void Assign(const Node& target, const Value& value) {
    if (!run_.Charge()) return;
    if (target.type == Type::kName) {
      scope_->variables.Set(target.value, value);
    } else if (target.type == Type::kAttribute) {
      const Value object = Evaluate(target[0]);
      if (object.is(Kind::kNamespace)) {
        object.attributes().Set(target.value, value);
      } else {
        run_.Fail({"cannot set '", target.name(), "' on ", object.Describe(),
                   "; only a namespace can be changed"});
      }
    } else {
      const Value parts = Iterate(run_, value);
      if (parts.items().size() != target.children.size()) {
        run_.Fail({"cannot unpack ", value.Describe(), " into ",
                   std::to_string(target.children.size()), " names"});
        return;
      }
      for (size_t i = 0; i < target.children.size(); ++i) {
        Assign(target[i], parts.items()[i]);
      }
    }
  }

  Value Evaluate(const Node& node) {
    const Frame frame(*this);
    if (!node.present() || !run_.Charge()) return {};
    run_.set_line(node.line);
    switch (node.type) {
      case Type::kName:
        return LookUp(node.value);
      case Type::kList:
      case Type::kTuple:
        return run_.NewList(EvaluateChildren(node), node.type == Type::kList
                                                        ? Kind::kList
                                                        : Kind::kTuple);
      case Type::kDict:
        return EvaluateDict(node);
      case Type::kAttribute:
        return GetAttribute(run_, Evaluate(node[0]), node.value);
      case Type::kItem:
      case Type::kArithmetic:
        return EvaluatePair(node);
      case Type::kSlice: {
        const List parts = EvaluateChildren(node);
        return Slice(run_, parts[0], parts[1], parts[2], parts[3]);
      }
      case Type::kCall:
      case Type::kFilter:
      case Type::kTest:
        return EvaluateCall(node);
      case Type::kNot:
        return Value::Bool(!Evaluate(node[0]).truthy());
      case Type::kAnd:
      case Type::kOr: {
        Value left = Evaluate(node[0]);
        if (left.truthy() == (node.type == Type::kOr)) return left;
        return Evaluate(node[1]);
      }
      case Type::kComparison:
        return Value::Bool(EvaluateComparison(node));
      case Type::kConditional:
        if (Evaluate(node[1]).truthy()) return Evaluate(node[0]);
        return node[2].present() ? Evaluate(node[2]) : Value::Undefined({});
      case Type::kCapture: {
        const InnerScope inner(*this, scope_);
        return Capture(node[0]);
      }
      case Type::kMacro:
        return Value::Function({.macro = &node, .scope = scope_});
      default:
        return node.value;
    }
  }

  Value LookUp(const Value& name) const {
    for (const Scope* scope = scope_.get(); scope != nullptr;
         scope = scope->parent.get()) {
      if (const Value* value = scope->variables.Find(name)) return *value;
    }
    const Builtin* global = FindGlobal(name.text());
    if (global == nullptr) return Value::Undefined(name);
    return Value::Function({.builtin = global});
  }

  List EvaluateChildren(const Node& node) {
    List values;
    values.reserve(node.children.size());
    for (const Node& child : node.children) values.push_back(Evaluate(child));
    return values;
  }

  Value EvaluateDict(const Node& node) {
    const List parts = EvaluateChildren(node);
    Dict entries;
    for (size_t i = 0; i < parts.size(); i += 2) {
      if (!Dict::IsKey(parts[i])) {
        return run_.Fail({"cannot use ", parts[i].Describe(), " as a key"});
      }
      entries.Set(parts[i], parts[i + 1]);
    }
    return run_.NewDict(std::move(entries));
  }

  Value EvaluatePair(const Node& node) {
    const Value left = Evaluate(node[0]);
    const Value right = Evaluate(node[1]);
    if (!run_.ok()) return {};
    return node.type == Type::kItem ? GetItem(run_, left, right)
                                    : Calculate(run_, node.name(), left, right);
  }

  bool EvaluateComparison(const Node& node) {
    Value left = Evaluate(node[0]);
    for (const Node& link : std::span(node.children).subspan(1)) {
      Value right = Evaluate(link[0]);
      if (!Compare(run_, link.name(), left, right)) return false;
      left = std::move(right);
    }
    return true;
  }

  void Spread(const Node& node, Arguments& arguments) {
    const Value source = Evaluate(node[0]);
    const Value members = Iterate(run_, source);
    for (const Value& member : members.items()) {
      if (node.name() == "*") {
        arguments.positional.push_back(member);
      } else if (source.is_dict() && member.is_string()) {
        arguments.named.Set(member, *source.dict().Find(member));
      } else {
        run_.Fail({"'**' needs a dict with strings as keys"});
      }
    }
  }

  Value EvaluateCall(const Node& node) {
    const Value subject = Evaluate(node[0]);
    Arguments arguments;
    for (const Node& argument : std::span(node.children).subspan(1)) {
      if (argument.type == Type::kNamed) {
        arguments.named.Set(argument.value, Evaluate(argument[0]));
      } else if (argument.type == Type::kSpread) {
        Spread(argument, arguments);
      } else {
        arguments.positional.push_back(Evaluate(argument));
      }
    }
    run_.set_line(node.line);
    if (node.type == Type::kFilter) {
      return ApplyFilter(run_, node.name(), subject, std::move(arguments));
    }
    if (node.type == Type::kTest) {
      return Value::Bool(
          ApplyTest(run_, node.name(), subject, std::move(arguments)));
    }
    if (!subject.is(Kind::kCallable)) {
      return run_.Fail({"cannot call ", subject.Describe()});
    }
    const Callable& callable = subject.callable();
    if (callable.macro != nullptr) return CallMacro(callable, arguments);
    return Invoke(run_, *callable.builtin, callable.self, std::move(arguments));
  }

  Value CallMacro(const Callable& callable, const Arguments& arguments) {
    const Node& macro = *callable.macro;
    const auto parameters = std::span(macro.children).subspan(1);
    if (arguments.positional.size() > parameters.size()) {
      return run_.Fail(
          {"the macro '", macro.name(), "' got too many arguments"});
    }
    const std::shared_ptr<Scope> home = callable.scope.lock();
    const InnerScope inner(*this, home != nullptr ? home : root_);
    for (const auto& [name, value] : arguments.named.entries()) {
      const auto unfilled = parameters.subspan(arguments.positional.size());
      if (name.text() != "caller" &&
          std::ranges::find(unfilled, name.text(), &Node::name) ==
              unfilled.end()) {
        return run_.Fail({"the macro '", macro.name(),
                          "' does not take the argument '", name.text(), "'"});
      }
      scope_->variables.Set(name, value);
    }
    for (size_t i = 0; i < parameters.size() && run_.Charge(); ++i) {
      const Node& parameter = parameters[i];
      if (i < arguments.positional.size()) {
        scope_->variables.Set(parameter.value, arguments.positional[i]);
      } else if (arguments.named.Find(parameter.value) == nullptr) {
        const Value value = parameter[0].present()
                                ? Evaluate(parameter[0])
                                : Value::Undefined(parameter.value);
        scope_->variables.Set(parameter.value, value);
      }
    }
    return Capture(macro[0]);
  }

  Value Capture(const Node& block) {
    std::string text;
    Execute(block, text);
    return Value::String(std::move(text));
  }

  Run& run_;
  const std::shared_ptr<Scope> root_;
  std::shared_ptr<Scope> scope_;
  const Value loop_name_ = Value::String("loop");
  int depth_ = 0;
};

}  // namespace

absl::StatusOr<std::string> Render(const Node& root, Dict variables,
                                   Limits limits) {
  Run run(limits);
  std::string text;
  Interpreter(run, std::move(variables)).Execute(root, text);
  if (!run.ok()) return absl::InvalidArgumentError(run.error());
  return text;
}

}  // namespace quire::jinja
