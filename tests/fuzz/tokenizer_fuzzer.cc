// The input is a tokenizer.json, and also a text for the tiny model's
// tokenizer.

#include "coordinator/text/tokenizer.h"
#include "coordinator/text/utf8.h"
#include "tests/fuzz/fuzz_target.h"

namespace quire {

void Fuzz(std::string_view input) {
  const std::string text = RepairUtf8(input.substr(0, 200));
  if (const auto tokenizer = Tokenizer::FromJson(input); tokenizer.ok()) {
    const auto ids = (*tokenizer)->Encode(text + " aa é<s> 12", true);
    if (ids.ok()) Require(IsValidUtf8((*tokenizer)->Decode(*ids, false)));
  }

  // Its normalizer may change a text once, but never again.
  static const auto tiny = Tokenizer::Load("tests/data/tiny/target").value();
  const auto round_trip = [](const std::string& original) {
    return tiny->Decode(tiny->Encode(original, false).value(), false);
  };
  const std::string normalized = round_trip(text);
  Require(round_trip(normalized) == normalized);
}

}  // namespace quire
