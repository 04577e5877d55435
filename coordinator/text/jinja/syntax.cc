// Parses the statements of a template.

#include "coordinator/text/jinja/syntax.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "common/status.h"
#include "coordinator/text/jinja/expression_parser.h"
#include "coordinator/text/jinja/run.h"
#include "coordinator/text/strings.h"
#include "coordinator/text/utf8.h"

namespace quire::jinja {
namespace {

class StatementParser : public ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  // Reads up to the name of one of the tags `enders`, or else to the end.
  Node Block(std::initializer_list<std::string_view> enders) {
    const Nested nested(*this);
    Node block = Make(Type::kBlock);
    while (!AtEnd()) {
      if (Accept("{{")) {
        Adopt(block, Tuple());
        Expect("}}");
      } else if (!Accept("{%")) {
        Adopt(block, Make(Type::kConstant, Next().text));
      } else if (std::ranges::any_of(enders,
                                     [&](auto tag) { return At(tag); })) {
        return block;
      } else {
        Adopt(block, Statement());
        Expect("%}");
      }
    }
    if (enders.size() > 0) FailExpecting(Concat("'", *enders.begin(), "'"));
    return block;
  }

 private:
  // Closes the current tag, and reads the block after it.
  Node Body(std::initializer_list<std::string_view> enders) {
    Accept(":");
    Expect("%}");
    return Block(enders);
  }

  // A body that is rendered on its own, so it cannot leave a loop outside it.
  Node DetachedBody(std::string_view ender) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    Node body = Body({ender});
    in_loop_ = was_in_loop;
    Expect(ender);
    return body;
  }

  Node Statement() {
    if (Accept("if")) return If();
    if (Accept("for")) return For();
    if (Accept("set")) return Set();
    if (Accept("macro")) return Macro();
    if (Accept("call")) return CallBlock();
    if (Accept("with")) return With();
    if (Accept("filter")) return FilteredBody("endfilter", /*first_bar=*/false);
    if (Accept("generation")) {
      return Make(Type::kScope, "", DetachedBody("endgeneration"));
    }
    if (in_loop_ && Accept("break")) return Make(Type::kBreak);
    if (in_loop_ && Accept("continue")) return Make(Type::kContinue);
    Fail("the tag '" + Excerpt(Peek().text) +
         "' is misplaced or not supported");
    return {};
  }

  Node If() {
    Node node = Make(Type::kIf);
    do {
      Adopt(node, Tuple(/*allow_conditional=*/false));
      Adopt(node, Body({"endif", "elif", "else"}));
    } while (Accept("elif"));
    if (Accept("else")) {
      Adopt(node, {});
      Adopt(node, Body({"endif"}));
    }
    Expect("endif");
    return node;
  }

  Node Target() {
    const Nested nested(*this);
    Node tuple = Make(Type::kTuple);
    do {
      if (Accept("(")) {
        Adopt(tuple, Target());
        Expect(")");
        continue;
      }
      Node name = Make(Type::kName, ExpectName());
      if (Accept("."))
        name = Make(Type::kAttribute, ExpectName(), std::move(name));
      Adopt(tuple, std::move(name));
    } while (Accept(","));
    return std::move(tuple.children.size() == 1 ? tuple.children[0] : tuple);
  }

  Node For() {
    Node node = Make(Type::kFor, "", Target());
    Expect("in");
    Adopt(node, Tuple(/*allow_conditional=*/false));
    Adopt(node, Accept("if") ? Expression() : Node());
    if (At("recursive")) Fail("'recursive' loops are not supported");
    const bool was_in_loop = std::exchange(in_loop_, true);
    Adopt(node, Body({"endfor", "else"}));
    in_loop_ = was_in_loop;
    Adopt(node, Accept("else") ? Body({"endfor"}) : Node());
    Expect("endfor");
    return node;
  }

  Node Set() {
    Node node = Make(Type::kSet, "", Target());
    Adopt(node,
          Accept("=") ? Tuple() : FilteredBody("endset", /*first_bar=*/true));
    return node;
  }

  // The filters come before the body that they apply to.
  Node FilteredBody(std::string_view ender, bool first_bar) {
    std::vector<Node> filters;
    if (!first_bar) filters.push_back(Filter({}));
    while (Accept("|")) filters.push_back(Filter({}));
    Node node = Make(Type::kCapture, "", DetachedBody(ender));
    for (Node& filter : filters) {
      if (!error().empty()) break;
      Node applied = Make(Type::kFilter, filter.name(), std::move(node));
      for (size_t i = 1; i < filter.children.size(); ++i) {
        Adopt(applied, std::move(filter.children[i]));
      }
      node = std::move(applied);
    }
    return node;
  }

  // Reads from after "(" through ")".
  std::vector<Node> Parameters() {
    std::vector<Node> parameters;
    while (!AtEnd() && !At(")")) {
      const std::string name = ExpectName();
      parameters.push_back(
          Make(Type::kNamed, name, Accept("=") ? Expression() : Node()));
      if (!Accept(",")) break;
    }
    Expect(")");
    return parameters;
  }

  Node MacroBody(std::string_view name, std::vector<Node> parameters,
                 std::string_view ender) {
    Node macro = Make(Type::kMacro, name, DetachedBody(ender));
    for (Node& parameter : parameters) Adopt(macro, std::move(parameter));
    return macro;
  }

  Node Macro() {
    const std::string name = ExpectName();
    Expect("(");
    Node macro = MacroBody(name, Parameters(), "endmacro");
    return Make(Type::kSet, "", Make(Type::kName, name), std::move(macro));
  }

  Node CallBlock() {
    std::vector<Node> parameters;
    if (Accept("(")) parameters = Parameters();
    Node call = Expression();
    if (call.type != Type::kCall) Fail("'call' needs a call to a macro");
    Adopt(call, Make(Type::kNamed, "caller",
                     MacroBody("caller", std::move(parameters), "endcall")));
    return call;
  }

  Node With() {
    Node targets = Make(Type::kTuple);
    Node values = Make(Type::kTuple);
    while (Peek().type == Token::Type::kName) {
      Adopt(targets, Make(Type::kName, ExpectName()));
      Expect("=");
      Adopt(values, Expression());
      if (!Accept(",")) break;
    }
    Node node =
        Make(Type::kScope, "",
             Make(Type::kSet, "", std::move(targets), std::move(values)));
    Adopt(node, Body({"endwith"}));
    Expect("endwith");
    return node;
  }

  bool in_loop_ = false;
};

}  // namespace

absl::StatusOr<Node> Parse(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    return InvalidArgument("it has ", source.size(), " bytes; the limit is ",
                           kMaxSourceBytes);
  }
  if (!IsValidUtf8(source)) return InvalidArgument("it is not valid UTF-8");
  QUIRE_ASSIGN_OR_RETURN(std::vector<Token> tokens, Tokenize(source));
  StatementParser parser(std::move(tokens));
  Node root = parser.Block({});
  if (!parser.error().empty()) return InvalidArgument(parser.error());
  return root;
}

}  // namespace quire::jinja
