// Lets the Python tests call the text library: one JSON request a line on
// standard input, and one reply a line, with either "result" or "error".

#include <iostream>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/status.h"
#include "coordinator/text/chat_template.h"
#include "coordinator/text/detokenizer.h"
#include "coordinator/text/jinja/interpreter.h"
#include "coordinator/text/json_value.h"
#include "coordinator/text/tokenizer.h"
#include "nlohmann/json.hpp"

namespace quire {
namespace {

using Json = nlohmann::ordered_json;

absl::StatusOr<Json> RenderJinja(const Json& request) {
  QUIRE_ASSIGN_OR_RETURN(const jinja::Node root,
                         jinja::Parse(request.value("source", "")));
  QUIRE_ASSIGN_OR_RETURN(const jinja::Value variables,
                         ToTemplateValue(request.at("variables")));
  return jinja::Render(root, variables.dict());
}

absl::StatusOr<Json> RenderChat(const Tokenizer& tokenizer, Json& request) {
  QUIRE_ASSIGN_OR_RETURN(
      const auto chat,
      ChatTemplate::Create(tokenizer.config(),
                           request.value("chat_template", "")));
  const Json tools = request["tools"];
  const Json kwargs = request["kwargs"];
  return chat->Render(
      request.at("messages"),
      {.tools = &tools,
       .kwargs = &kwargs,
       .add_generation_prompt = request.value("add_generation_prompt", false),
       .continue_final_message =
           request.value("continue_final_message", false)});
}

// Decodes `ids` as the continuation of `prompt`.
std::string Decode(const Tokenizer& tokenizer, const Json& request) {
  Detokenizer detokenizer(tokenizer,
                          request.value("prompt", std::vector<int32_t>()),
                          request.value("skip_special_tokens", false));
  std::string text;
  for (const Json& id : request.at("ids")) text += detokenizer.Push(id);
  return text + detokenizer.Finish();
}

absl::StatusOr<Json> Answer(Json request,
                            std::unique_ptr<Tokenizer>& tokenizer) {
  const std::string op = request.value("op", "");
  if (op == "jinja") return RenderJinja(request);
  if (op == "load") {
    QUIRE_ASSIGN_OR_RETURN(tokenizer, Tokenizer::Load(request.at("folder")));
    return Json(tokenizer->vocab_size());
  }
  if (tokenizer == nullptr) return InvalidArgument("no tokenizer is loaded");
  if (op == "chat") return RenderChat(*tokenizer, request);
  if (op == "decode") return Json(Decode(*tokenizer, request));
  if (op != "encode") return InvalidArgument("unknown op ", op);
  return tokenizer->Encode(request.value("text", ""),
                           request.value("add_special_tokens", false));
}

}  // namespace
}  // namespace quire

int main() {
  std::ios::sync_with_stdio(false);
  std::unique_ptr<quire::Tokenizer> tokenizer;
  for (std::string line; std::getline(std::cin, line);) {
    auto result = quire::Answer(quire::Json::parse(line), tokenizer);
    quire::Json reply;
    if (result.ok()) {
      reply["result"] = *std::move(result);
    } else {
      reply["error"] = std::string(result.status().message());
    }
    std::cout << reply.dump() << '\n' << std::flush;
  }
}
