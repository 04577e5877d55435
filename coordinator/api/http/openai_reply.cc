#include "coordinator/api/http/openai_reply.h"

#include <ctime>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "coordinator/api/http/errors.h"
#include "coordinator/api/http/json_writer.h"
#include "coordinator/api/http/logprobs_writer.h"

namespace quire {
namespace {

void WriteFinish(const ChoiceDelta& delta, JsonWriter& json) {
  if (delta.finish_reason == FinishReason::kNone) {
    json.Raw(R"("finish_reason":null)");
    return;
  }
  json.Key("finish_reason").String(FinishReasonName(delta)).Key("stop_reason");
  if (delta.stop_string) {
    json.String(*delta.stop_string);
  } else {
    delta.stop_token ? json.Int(*delta.stop_token) : json.Null();
  }
}

void WriteToolCalls(const ChoiceDelta& delta, bool stream, JsonWriter& json) {
  json.Key("tool_calls").BeginArray();
  for (const auto& [id, call] : delta.tool_calls) {
    json.BeginObject();
    if (stream) json.Key("index").Int(call.index);
    json.Key("id").String(id).Key("type").String("function");
    json.Key("function").BeginObject().Key("name").String(call.name);
    json.Key("arguments").String(call.arguments).EndObject().EndObject();
  }
  json.EndArray();
}

class OpenAiReply final : public ReplySource {
 public:
  OpenAiReply(std::unique_ptr<GenerationReader> generation,
              OpenAiReplyOptions options, const Tokenizer& tokenizer)
      : generation_(std::move(generation)),
        options_(options),
        stream_(generation_->settings().stream),
        logprobs_(tokenizer, options.return_tokens_as_token_ids),
        text_offsets_(options.logprobs ? generation_->num_choices() : 0) {
    std::string_view object = "text_completion";
    if (options.chat) {
      object = stream_ ? "chat.completion.chunk" : "chat.completion";
    }
    JsonWriter json(envelope_);
    json.Key("id").String(generation_->settings().id);
    json.Key("object").String(object).Key("created").Int(std::time(nullptr));
    json.Key("model").String(generation_->settings().model);
  }

  void Poll(ReplyPart& part) override {
    generation_->Read(update_);
    part.last = update_.end.has_value();
    if (stream_) return WriteEvents(part);
    if (!part.last) return;
    if (!update_.end->ok()) {
      part = ErrorReply(*update_.end);
      return;
    }
    part.status = 200;
    WriteDocument(update_.choices, /*with_usage=*/true, part.body);
  }

 private:
  void WriteEvents(ReplyPart& part) {
    if (!std::exchange(head_sent_, true)) {
      part.status = 200;
      part.content_type = "text/event-stream; charset=utf-8";
      // The second stops nginx from buffering the stream.
      part.headers = "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n";
    }
    std::string& out = part.body;
    for (ChoiceDelta& delta : update_.choices) {
      if (options_.chat && delta.first) {
        ChoiceDelta role;
        role.index = delta.index;
        role.first = std::exchange(delta.first, false);
        WriteEvent({&role, 1}, options_.continuous_usage, out);
      }
      WriteEvent({&delta, 1}, options_.continuous_usage, out);
    }
    if (!part.last) return;
    if (!update_.end->ok()) {
      out += "data: ";
      AppendErrorJson(*update_.end, out);
      out += "\n\n";
    } else if (options_.include_usage) {
      WriteEvent({}, /*with_usage=*/true, out);
    }
    out += "data: [DONE]\n\n";
  }

  void WriteEvent(std::span<const ChoiceDelta> choices, bool with_usage,
                  std::string& out) {
    out += "data: ";
    WriteDocument(choices, with_usage, out);
    out += "\n\n";
  }

  void WriteDocument(std::span<const ChoiceDelta> choices, bool with_usage,
                     std::string& out) {
    JsonWriter json(out);
    json.BeginObject().Raw(envelope_).Key("choices").BeginArray();
    for (const ChoiceDelta& delta : choices) {
      json.BeginObject().Key("index").Int(delta.index);
      options_.chat ? WriteChat(delta, json) : WriteCompletion(delta, json);
      WriteFinish(delta, json);
      if (options_.return_token_ids) json.Key("token_ids").Ints(delta.tokens);
      json.EndObject();
    }
    json.EndArray();
    // A chat has one prompt, which is described outside the choices.
    if (options_.chat && !std::exchange(prompt_sent_, true)) {
      WritePrompt(generation_->prompt_of(0), json);
    }
    if (with_usage) WriteUsage(json);
    json.EndObject();
  }

  void WriteCompletion(const ChoiceDelta& delta, JsonWriter& json) {
    const GenerationReader::PromptInfo& prompt =
        generation_->prompt_of(delta.index);
    const bool echo = options_.echo && delta.first;
    json.Key("text");
    echo ? json.String(prompt.echo + delta.text) : json.String(delta.text);
    json.Key("logprobs");
    if (options_.logprobs) {
      logprobs_.WriteCompletion(echo ? &prompt : nullptr, delta.logprobs,
                                text_offsets_[delta.index], json);
    } else {
      json.Null();
    }
    if (delta.first) WritePrompt(prompt, json);
  }

  void WriteChat(const ChoiceDelta& delta, JsonWriter& json) const {
    json.Key(stream_ ? "delta" : "message").BeginObject();
    if (delta.first) json.Key("role").String("assistant");
    if (!delta.text.empty() ||
        (delta.reasoning.empty() && delta.tool_calls.empty())) {
      json.Key("content").String(delta.text);
    } else if (!stream_) {
      json.Key("content").Null();
    }
    if (!delta.reasoning.empty()) {
      // Clients read one name or the other.
      json.Key("reasoning").String(delta.reasoning);
      json.Key("reasoning_content").String(delta.reasoning);
    }
    if (!delta.tool_calls.empty()) WriteToolCalls(delta, stream_, json);
    json.EndObject().Key("logprobs");
    if (delta.logprobs.empty()) {
      json.Null();
    } else {
      logprobs_.WriteChat(delta.logprobs, json);
    }
  }

  void WritePrompt(const GenerationReader::PromptInfo& prompt,
                   JsonWriter& json) const {
    if (options_.return_token_ids) {
      json.Key("prompt_token_ids").Ints(prompt.tokens);
    }
    if (options_.prompt_logprobs) {
      logprobs_.WritePrompt(prompt.output.logprobs,
                            json.Key("prompt_logprobs"));
    }
  }

  void WriteUsage(JsonWriter& json) const {
    const Usage& usage = generation_->usage();
    json.Key("usage").BeginObject();
    json.Key("prompt_tokens").Int(usage.prompt_tokens);
    json.Key("completion_tokens").Int(usage.completion_tokens);
    json.Key("total_tokens").Int(usage.prompt_tokens + usage.completion_tokens);
    json.Key("prompt_tokens_details").BeginObject();
    json.Key("cached_tokens").Int(usage.cached_tokens).EndObject().EndObject();
  }

  std::unique_ptr<GenerationReader> generation_;
  OpenAiReplyOptions options_;
  bool stream_;
  LogprobsWriter logprobs_;
  std::vector<int64_t> text_offsets_;  // By choice.
  std::string envelope_;               // The members that every document has.
  GenerationUpdate update_;
  bool head_sent_ = false;
  bool prompt_sent_ = false;
};

}  // namespace

std::unique_ptr<ReplySource> MakeOpenAiReply(
    std::unique_ptr<GenerationReader> generation, OpenAiReplyOptions options,
    const Tokenizer& tokenizer) {
  return std::make_unique<OpenAiReply>(std::move(generation), options,
                                       tokenizer);
}

}  // namespace quire
