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

// A token is named by the characters that it completes, so one that only begins
// a character is named "".
class LogprobsWriter {
 public:
  // How far a choice has been written.
  struct Cursor {
    int64_t text_offset = 0;  // In characters.
    std::string unfinished;   // The first bytes of a character.
  };

  // With `as_ids`, a token is written as "token_id:123".
  LogprobsWriter(const Tokenizer& tokenizer, bool as_ids)
      : tokenizer_(tokenizer), as_ids_(as_ids) {}

  // Parallel arrays, which start with the prompt if `echoed` is not null.
  void WriteCompletion(const GenerationReader::PromptInfo* echoed,
                       std::span<const PositionLogprobs> positions,
                       Cursor& cursor, JsonWriter& json) const;

  void WriteChat(std::span<const PositionLogprobs> positions, Cursor& cursor,
                 JsonWriter& json) const;

  // vLLM's prompt_logprobs: null, and then a map by token id for each token.
  void WritePrompt(const GenerationReader::PromptInfo& prompt,
                   JsonWriter& json) const;

 private:
  std::string Name(int32_t token, const Cursor& cursor) const;
  void Advance(int32_t token, Cursor& cursor) const;
  void WriteAlternatives(const PositionLogprobs& position, const Cursor& cursor,
                         JsonWriter& json) const;
  void WriteChatMembers(TokenLogprob entry, const Cursor& cursor,
                        JsonWriter& json) const;
  void WriteRanked(TokenLogprob entry, int32_t rank, const Cursor& cursor,
                   JsonWriter& json) const;

  const Tokenizer& tokenizer_;
  bool as_ids_;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_HTTP_LOGPROBS_WRITER_H_
