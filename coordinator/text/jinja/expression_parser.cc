#include "coordinator/text/jinja/expression_parser.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "coordinator/text/jinja/run.h"
#include "coordinator/text/strings.h"

namespace quire::jinja {

ExpressionParser::Nested::Nested(ExpressionParser& parser) : parser_(parser) {
  if (++parser.nesting_ > kMaxNesting) {
    parser.Fail("nesting is deeper than " + std::to_string(kMaxNesting));
  }
}

const Token& ExpressionParser::Peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

Token ExpressionParser::Next() {
  Token token = Peek();
  if (!AtEnd()) ++position_;
  return token;
}

bool ExpressionParser::At(std::string_view word, size_t ahead) const {
  const Token& token = Peek(ahead);
  return (token.type == Token::Type::kName ||
          token.type == Token::Type::kSymbol) &&
         token.text == word;
}

bool ExpressionParser::Accept(std::string_view word) {
  if (!At(word)) return false;
  ++position_;
  return true;
}

void ExpressionParser::Expect(std::string_view word) {
  if (!Accept(word)) FailExpecting("'" + std::string(word) + "'");
}

std::string ExpressionParser::ExpectName() {
  if (Peek().type != Token::Type::kName) FailExpecting("a name");
  return Next().text;
}

void ExpressionParser::Fail(const std::string& message) {
  if (error_.empty())
    error_ = "line " + std::to_string(Peek().line) + ": " + message;
  position_ = tokens_.size() - 1;
}

void ExpressionParser::FailExpecting(std::string_view expected) {
  Fail("expected " + std::string(expected) + ", found " +
       (AtEnd() ? "the end" : "'" + Excerpt(Peek().text) + "'"));
}

Node ExpressionParser::Make(Type type, std::string_view name) {
  return {.type = type,
          .line = tokens_[std::max<size_t>(position_, 1) - 1].line,
          .value = Value::String(std::string(name))};
}

Node ExpressionParser::Make(Type type, std::string_view name, Node first) {
  Node node = Make(type, name);
  Adopt(node, std::move(first));
  return node;
}

Node ExpressionParser::Make(Type type, std::string_view name, Node first,
                            Node second) {
  Node node = Make(type, name, std::move(first));
  Adopt(node, std::move(second));
  return node;
}

// A chain such as a + b + c grows the tree without nesting in the source.
void ExpressionParser::Adopt(Node& parent, Node child) {
  parent.height = std::max(parent.height, child.height + 1);
  parent.children.push_back(std::move(child));
  if (parent.height > kMaxEvaluationDepth) {
    Fail("operations are chained more than " +
         std::to_string(kMaxEvaluationDepth) + " deep");
  }
}

Node ExpressionParser::Tuple(bool allow_conditional) {
  const auto item = [&] { return allow_conditional ? Expression() : Or(); };
  Node first = item();
  if (!At(",")) return first;
  Node tuple = Make(Type::kTuple, "", std::move(first));
  while (Accept(",") && !At(")") && !At("}}") && !At("%}"))
    Adopt(tuple, item());
  return tuple;
}

Node ExpressionParser::Expression() {
  const Nested nested(*this);
  Node node = Or();
  while (Accept("if")) {
    node = Make(Type::kConditional, "", std::move(node), Or());
    Adopt(node, Accept("else") ? Expression() : Node());
  }
  return node;
}

Node ExpressionParser::Or() {
  Node node = And();
  while (Accept("or")) node = Make(Type::kOr, "", std::move(node), And());
  return node;
}

Node ExpressionParser::And() {
  Node node = Not();
  while (Accept("and")) node = Make(Type::kAnd, "", std::move(node), Not());
  return node;
}

Node ExpressionParser::Not() {
  if (!Accept("not")) return Comparison();
  const Nested nested(*this);
  return Make(Type::kNot, "", Not());
}

Node ExpressionParser::Comparison() {
  const auto read_operator = [&]() -> std::string_view {
    for (const char* op : {"==", "!=", "<", "<=", ">", ">=", "in"}) {
      if (Accept(op)) return op;
    }
    return At("in", 1) && Accept("not") && Accept("in") ? "not in" : "";
  };
  Node left = Arithmetic(0);
  std::string_view op = read_operator();
  if (op.empty()) return left;
  Node chain = Make(Type::kComparison, "", std::move(left));
  for (; !op.empty(); op = read_operator()) {
    Adopt(chain, Make(Type::kNamed, op, Arithmetic(0)));
  }
  return chain;
}

Node ExpressionParser::Arithmetic(size_t level) {
  // From the loosest to the tightest. All bind to the left, even "**".
  static constexpr std::array<std::array<std::string_view, 4>, 4> kLevels = {
      {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}};
  if (level == kLevels.size()) return Unary(/*allow_filters=*/true);
  Node node = Arithmetic(level + 1);
  while (std::ranges::any_of(kLevels[level], [&](auto op) { return At(op); })) {
    const std::string op = Next().text;
    node = Make(Type::kArithmetic, op, std::move(node), Arithmetic(level + 1));
  }
  return node;
}

Node ExpressionParser::Unary(bool allow_filters) {
  Node node;
  if (At("-") || At("+")) {
    const Nested nested(*this);
    const std::string op = Next().text;
    Node zero = Make(Type::kConstant);
    zero.value = Value::Int(0);
    node = Make(Type::kArithmetic, op, std::move(zero), Unary(false));
  } else {
    node = Postfix(Primary());
  }
  while (allow_filters && (At("|") || At("is"))) {
    node = Next().text == "|" ? Filter(std::move(node)) : Test(std::move(node));
  }
  return node;
}

Node ExpressionParser::Postfix(Node node) {
  while (true) {
    if (Accept("[")) {
      node = Subscript(std::move(node));
    } else if (Accept("(")) {
      node = Make(Type::kCall, "", std::move(node));
      ReadArguments(node);
    } else if (!Accept(".")) {
      return node;
    } else if (Peek().type == Token::Type::kInteger) {
      node = Make(Type::kItem, "", std::move(node), Literal());
    } else {
      node = Make(Type::kAttribute, ExpectName(), std::move(node));
    }
  }
}

Node ExpressionParser::Subscript(Node object) {
  const auto bound = [&] { return At(":") || At("]") ? Node() : Expression(); };
  Node first = At(":") ? Node() : Expression();
  Node node = Make(At(":") ? Type::kSlice : Type::kItem, "", std::move(object),
                   std::move(first));
  if (Accept(":")) {
    Adopt(node, bound());
    Adopt(node, Accept(":") ? bound() : Node());
  }
  Expect("]");
  return node;
}

void ExpressionParser::ReadArguments(Node& call) {
  while (!AtEnd() && !At(")")) {
    if (At("*") || At("**")) {
      const std::string stars = Next().text;
      Adopt(call, Make(Type::kSpread, stars, Expression()));
    } else if (Peek().type == Token::Type::kName && At("=", 1)) {
      const std::string name = ExpectName();
      Expect("=");
      Adopt(call, Make(Type::kNamed, name, Expression()));
    } else {
      Adopt(call, Expression());
    }
    if (!Accept(",")) break;
  }
  Expect(")");
}

Node ExpressionParser::Filter(Node subject) {
  Node node = Make(Type::kFilter, ExpectName(), std::move(subject));
  if (Accept("(")) ReadArguments(node);
  return node;
}

Node ExpressionParser::Test(Node subject) {
  const bool negated = Accept("not");
  Node node = Make(Type::kTest, ExpectName(), std::move(subject));
  if (Accept("(")) {
    ReadArguments(node);
  } else if (Peek().type == Token::Type::kSymbol
                 ? At("[") || At("{")
                 : !At("else") && !At("or") && !At("and")) {
    Adopt(node, Postfix(Primary()));
  }
  return negated ? Make(Type::kNot, "", std::move(node)) : std::move(node);
}

Node ExpressionParser::Primary() {
  if (Accept("[")) return Collection(Type::kList, "]");
  if (Accept("{")) return Collection(Type::kDict, "}");
  if (!Accept("(")) return Literal();
  Node node = At(")") ? Make(Type::kTuple) : Tuple();
  Expect(")");
  return node;
}

Node ExpressionParser::Collection(Type type, std::string_view closer) {
  Node node = Make(type);
  while (!AtEnd() && !At(closer)) {
    Adopt(node, Expression());
    if (type == Type::kDict) {
      Expect(":");
      Adopt(node, Expression());
    }
    if (!Accept(",")) break;
  }
  Expect(closer);
  return node;
}

Node ExpressionParser::Literal() {
  if (AtEnd() || Peek().type == Token::Type::kSymbol)
    FailExpecting("an expression");
  auto [type, text, line] = Next();
  const char* end = text.data() + text.size();
  Node node = Make(Type::kConstant);
  std::errc error{};
  if (type == Token::Type::kString) {
    while (Peek().type == Token::Type::kString) text += Next().text;
    node.value = Value::String(std::move(text));
  } else if (type == Token::Type::kInteger) {
    int64_t integer = 0;
    error = std::from_chars(text.data(), end, integer).ec;
    node.value = Value::Int(integer);
  } else if (type == Token::Type::kFloat) {
    double number = 0;
    error = std::from_chars(text.data(), end, number).ec;
    node.value = Value::Float(number);
  } else if (text == "true" || text == "True" || text == "false" ||
             text == "False") {
    node.value = Value::Bool(text.ends_with("rue"));
  } else if (text == "none" || text == "None") {
    node.value = Value::None();
  } else {
    node = Make(Type::kName, text);
  }
  if (error != std::errc()) Fail("a number does not fit in 64 bits");
  return node;
}

}  // namespace quire::jinja
