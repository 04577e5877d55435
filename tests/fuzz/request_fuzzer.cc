// The input is the body of an HTTP request. Chats that parse are rendered too.

#include <variant>

#include "coordinator/api/request/openai_request.h"
#include "coordinator/text/chat_template.h"
#include "tests/fuzz/fuzz_target.h"

namespace quire {

void Fuzz(std::string_view input) {
  ParseCompletionRequest(input).IgnoreError();
  ParseTokenizeRequest(input).IgnoreError();
  ParseDetokenizeRequest(input).IgnoreError();
  const auto parsed = ParseChatRequest(input);
  if (!parsed.ok()) return;
  static const auto chat_template =
      ChatTemplate::Create({}, "tests/text/templates/tagged.jinja").value();
  const auto& chat = std::get<ChatPrompt>(parsed->request.prompts.at(0));
  chat_template
      ->Render(*chat.messages,
               {.tools = chat.tools.get(),
                .kwargs = chat.kwargs.get(),
                .add_generation_prompt = !chat.continue_final_message,
                .continue_final_message = chat.continue_final_message})
      .IgnoreError();
}

}  // namespace quire
