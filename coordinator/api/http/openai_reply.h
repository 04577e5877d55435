// Writes a generation as an OpenAI completion or chat completion.

#ifndef QUIRE_COORDINATOR_API_HTTP_OPENAI_REPLY_H_
#define QUIRE_COORDINATOR_API_HTTP_OPENAI_REPLY_H_

#include <functional>
#include <memory>

#include "coordinator/api/generation_reader.h"
#include "coordinator/api/http/transport.h"
#include "coordinator/api/request/openai_request.h"
#include "coordinator/text/tokenizer.h"

namespace quire {

// One JSON document, or server-sent events if the generation streams. Long
// output is written in parts, with a call of `wake` to ask for the next Poll.
std::unique_ptr<ReplySource> MakeOpenAiReply(
    std::unique_ptr<GenerationReader> generation, OpenAiReplyOptions options,
    const Tokenizer& tokenizer, std::function<void()> wake);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_HTTP_OPENAI_REPLY_H_
