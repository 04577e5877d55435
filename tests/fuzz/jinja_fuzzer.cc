// The input is a template.

#include "coordinator/text/jinja/interpreter.h"
#include "coordinator/text/json_value.h"
#include "coordinator/text/utf8.h"
#include "tests/fuzz/fuzz_target.h"

namespace quire {

void Fuzz(std::string_view input) {
  static const jinja::Value variables = ParseTemplateValue(R"({
      "s": " aé 😀\n", "n": [1, -2.5, 9223372036854775807, -9223372036854775808],
      "d": {"a": null, "b": [true], "c": {}}, "tools": null,
      "messages": [{"role": "user", "content": "a"}, {"role": "assistant",
        "content": "b", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}]})")
                                            .value();
  const auto root = jinja::Parse(input);
  if (!root.ok()) return;
  const auto text = jinja::Render(*root, variables.dict(),
                                  {.steps = 20'000, .text_bytes = 20'000});
  Require(IsValidUtf8(text.ok() ? *text : text.status().ToString()));
}

}  // namespace quire
