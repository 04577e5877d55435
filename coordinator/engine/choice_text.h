// The text of one choice: its tokens decoded, up to a stop string.

#ifndef QUIRE_COORDINATOR_ENGINE_CHOICE_TEXT_H_
#define QUIRE_COORDINATOR_ENGINE_CHOICE_TEXT_H_

#include <cstdint>
#include <string>

#include "coordinator/engine/request.h"
#include "coordinator/text/detokenizer.h"
#include "coordinator/text/stop_matcher.h"

namespace quire {

class ChoiceText {
 public:
  ChoiceText(const Tokenizer& tokenizer, const GenerationRequest& request)
      : detokenizer_(tokenizer, request.prompt, request.skip_special_tokens),
        stops_(request.stop_strings, request.include_stop_str_in_output) {}

  // Adds what can be shown of the token to `output`, and finishes `output` if
  // that completes a stop string.
  void Push(int32_t token, bool may_stop, ChoiceOutput& output) {
    output.text += stops_.Push(detokenizer_.Push(token), may_stop);
    if (!stops_.stopped()) return;
    output.finish_reason = FinishReason::kStop;
    output.stop_string = stops_.matched();
  }

  // Adds whatever was held back.
  void Finish(ChoiceOutput& output) {
    if (stops_.stopped()) return;
    output.text += stops_.Push(detokenizer_.Finish(), /*may_stop=*/false);
    output.text += stops_.Finish();
  }

 private:
  Detokenizer detokenizer_;
  StopMatcher stops_;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_ENGINE_CHOICE_TEXT_H_
