// Turns generated tokens into text, one token at a time.

#ifndef QUIRE_COORDINATOR_TEXT_DETOKENIZER_H_
#define QUIRE_COORDINATOR_TEXT_DETOKENIZER_H_

#include <cstdint>
#include <span>
#include <string>

#include "coordinator/text/tokenizer.h"

namespace quire {

// Every piece that it returns is valid UTF-8. Each token takes constant time.
class Detokenizer {
 public:
  // `tokenizer` outlives this object. `prompt` is the whole prompt or its tail,
  // and is not kept. It decides whether the output starts a text, and whether
  // it continues an unfinished character.
  Detokenizer(const Tokenizer& tokenizer, std::span<const int32_t> prompt,
              bool skip_special_tokens);

  // The text that this token completes, which may be empty.
  std::string Push(int32_t id);
  // Ends the text: U+FFFD if a character is unfinished, else nothing.
  std::string Finish();

 private:
  const Tokenizer* tokenizer_;
  bool skip_special_tokens_;
  bool strip_next_space_;
  std::string unfinished_;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_DETOKENIZER_H_
