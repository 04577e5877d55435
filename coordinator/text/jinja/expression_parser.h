// Parses the expressions of a template, with Jinja's precedences.

#ifndef QUIRE_COORDINATOR_TEXT_JINJA_EXPRESSION_PARSER_H_
#define QUIRE_COORDINATOR_TEXT_JINJA_EXPRESSION_PARSER_H_

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "coordinator/text/jinja/lexer.h"
#include "coordinator/text/jinja/syntax.h"

namespace quire::jinja {

// Keeps the first error and then sees only the end of the template, so every
// rule returns without being checked.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Token> tokens)
      : tokens_(std::move(tokens)) {}

  const std::string& error() const { return error_; }

 protected:
  using Type = Node::Type;

  // Counts one level of nesting while it lives.
  class Nested {
   public:
    explicit Nested(ExpressionParser& parser);
    ~Nested() { --parser_.nesting_; }

   private:
    ExpressionParser& parser_;
  };

  const Token& Peek(size_t ahead = 0) const;
  bool AtEnd() const { return Peek().type == Token::Type::kEnd; }
  Token Next();
  // `word` is a name or a symbol.
  bool At(std::string_view word, size_t ahead = 0) const;
  bool Accept(std::string_view word);
  void Expect(std::string_view word);
  std::string ExpectName();
  void Fail(const std::string& message);
  void FailExpecting(std::string_view expected);

  Node Make(Type type, std::string_view name = {});
  Node Make(Type type, std::string_view name, Node first);
  Node Make(Type type, std::string_view name, Node first, Node second);
  void Adopt(Node& parent, Node child);

  // Expressions separated by commas make a tuple.
  Node Tuple(bool allow_conditional = true);
  Node Expression();
  Node Primary();
  Node Filter(Node subject);
  // Reads from after "(" through ")".
  void ReadArguments(Node& call);

 private:
  Node Or();
  Node And();
  Node Not();
  Node Comparison();
  Node Arithmetic(size_t level);
  Node Unary(bool allow_filters);
  Node Postfix(Node node);
  Node Subscript(Node object);
  Node Test(Node subject);
  Node Literal();
  Node Collection(Type type, std::string_view closer);

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int nesting_ = 0;
  std::string error_;
};

}  // namespace quire::jinja

#endif  // QUIRE_COORDINATOR_TEXT_JINJA_EXPRESSION_PARSER_H_
