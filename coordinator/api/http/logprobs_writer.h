// The three shapes that logprobs take in OpenAI's and vLLM's replies.

#ifndef QUIRE_COORDINATOR_API_HTTP_LOGPROBS_WRITER_H_
#define QUIRE_COORDINATOR_API_HTTP_LOGPROBS_WRITER_H_

#include <cstdint>
#include <span>
#include <string>

#include "common/step.h"
#include "coordinator/api/generation_reader.h"
#include "coordinator/api/http/json_writer.h"
#include "coordinator/text/tokenizer.h"

namespace quire {

class LogprobsWriter {
 public:
  // With `as_ids`, a token is written as "token_id:123".
  LogprobsWriter(const Tokenizer& tokenizer, bool as_ids)
      : tokenizer_(tokenizer), as_ids_(as_ids) {}

  // Parallel arrays, which start with the prompt if `echoed` is not null.
  // `text_offset` counts the choice's characters so far.
  void WriteCompletion(const GenerationReader::PromptInfo* echoed,
                       std::span<const PositionLogprobs> positions,
                       int64_t& text_offset, JsonWriter& json) const;

  void WriteChat(std::span<const PositionLogprobs> positions,
                 JsonWriter& json) const;

  // vLLM's prompt_logprobs: null, and then a map by token id for each token.
  void WritePrompt(std::span<const PositionLogprobs> positions,
                   JsonWriter& json) const;

 private:
  std::string Name(int32_t token) const;
  void WriteAlternatives(const PositionLogprobs& position,
                         JsonWriter& json) const;
  void WriteChatMembers(TokenLogprob entry, JsonWriter& json) const;
  void WriteRanked(TokenLogprob entry, int32_t rank, JsonWriter& json) const;

  const Tokenizer& tokenizer_;
  bool as_ids_;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_HTTP_LOGPROBS_WRITER_H_
