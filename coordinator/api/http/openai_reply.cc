#include "coordinator/api/http/openai_reply.h"

#include <ctime>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "coordinator/api/http/errors.h"
#include "coordinator/api/http/json_writer.h"
#include "coordinator/api/http/logprobs_writer.h"

namespace quire {
namespace {

// A part ends with the choice that takes it past this size, so that the loop's
// other connections get their turn.
constexpr size_t kPartBytes = size_t{256} << 10;

void WriteUsage(const Usage& usage, JsonWriter& json) {
  json.Key("usage").BeginObject();
  json.Key("prompt_tokens").Int(usage.prompt_tokens);
  json.Key("completion_tokens").Int(usage.completion_tokens);
  json.Key("total_tokens").Int(usage.prompt_tokens + usage.completion_tokens);
  json.Key("prompt_tokens_details").BeginObject();
  json.Key("cached_tokens").Int(usage.cached_tokens).EndObject().EndObject();
}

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
              OpenAiReplyOptions options, const Tokenizer& tokenizer,
              std::function<void()> wake)
      : generation_(std::move(generation)),
        wake_(std::move(wake)),
        options_(options),
        stream_(generation_->settings().stream),
        logprobs_(tokenizer, options.return_tokens_as_token_ids),
        choices_(generation_->num_choices()) {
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
    const bool resumed = !AllWritten();
    if (!resumed) {
      generation_->Read(update_);
      num_written_ = 0;
    }
    stream_ ? WriteEvents(part) : WriteWhole(part);
    // A Poll that did not read may have used up the generation's wake-up.
    if (!part.last && (resumed || !AllWritten())) wake_();
  }

 private:
  struct Choice {
    int64_t num_tokens = 0;
    LogprobsWriter::Cursor cursor;
  };

  bool AllWritten() const { return num_written_ == update_.choices.size(); }

  void WriteWhole(ReplyPart& part) {
    if (!update_.end) return;
    if (!update_.end->ok()) {
      part = ErrorReply(*update_.end);
      return;
    }
    JsonWriter json(part.body);
    if (std::exchange(head_sent_, true)) {
      part.body += ',';
    } else {
      part.status = 200;
      BeginDocument(json);
    }
    while (!AllWritten() && part.body.size() < kPartBytes) {
      const ChoiceDelta delta = std::move(update_.choices[num_written_++]);
      WriteChoice(delta, json);
    }
    part.last = AllWritten();
    if (part.last) EndDocument(&generation_->usage(), json);
  }

  void WriteEvents(ReplyPart& part) {
    if (!std::exchange(head_sent_, true)) {
      part.status = 200;
      part.content_type = "text/event-stream; charset=utf-8";
      // The second stops nginx from buffering the stream.
      part.headers = "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n";
    }
    std::string& out = part.body;
    while (!AllWritten() && out.size() < kPartBytes) {
      ChoiceDelta& delta = update_.choices[num_written_++];
      if (options_.chat && delta.first) {
        ChoiceDelta role;
        role.index = delta.index;
        role.first = std::exchange(delta.first, false);
        WriteChoiceEvent(role, out);
      }
      WriteChoiceEvent(delta, out);
    }
    if (!AllWritten() || !update_.end) return;
    part.last = true;
    if (!update_.end->ok()) {
      out += "data: ";
      AppendErrorJson(*update_.end, out);
      out += "\n\n";
    } else if (options_.include_usage) {
      WriteEvent(nullptr, &generation_->usage(), out);
    }
    out += "data: [DONE]\n\n";
  }

  // As in vLLM, continuous usage is that of the one choice and its prompt.
  void WriteChoiceEvent(const ChoiceDelta& delta, std::string& out) {
    const GenerationReader::PromptInfo& prompt =
        generation_->prompt_of(delta.index);
    Choice& choice = choices_[delta.index];
    choice.num_tokens += std::ssize(delta.tokens);
    const Usage usage{
        .prompt_tokens = static_cast<int32_t>(prompt.tokens.size()),
        .cached_tokens = prompt.output.cached_tokens,
        .completion_tokens = choice.num_tokens};
    WriteEvent(&delta, options_.continuous_usage ? &usage : nullptr, out);
  }

  // Either pointer may be null.
  void WriteEvent(const ChoiceDelta* delta, const Usage* usage,
                  std::string& out) {
    out += "data: ";
    JsonWriter json(out);
    BeginDocument(json);
    if (delta != nullptr) WriteChoice(*delta, json);
    EndDocument(usage, json);
    out += "\n\n";
  }

  void BeginDocument(JsonWriter& json) const {
    json.BeginObject().Raw(envelope_).Key("choices").BeginArray();
  }

  void WriteChoice(const ChoiceDelta& delta, JsonWriter& json) {
    json.BeginObject().Key("index").Int(delta.index);
    options_.chat ? WriteChat(delta, json) : WriteCompletion(delta, json);
    WriteFinish(delta, json);
    if (options_.return_token_ids) json.Key("token_ids").Ints(delta.tokens);
    json.EndObject();
  }

  void EndDocument(const Usage* usage, JsonWriter& json) {
    json.EndArray();
    // A chat has one prompt, which is described outside the choices.
    if (options_.chat && !std::exchange(prompt_sent_, true)) {
      WritePrompt(generation_->prompt_of(0), json);
    }
    if (usage != nullptr) WriteUsage(*usage, json);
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
                                choices_[delta.index].cursor, json);
    } else {
      json.Null();
    }
    if (delta.first) WritePrompt(prompt, json);
  }

  void WriteChat(const ChoiceDelta& delta, JsonWriter& json) {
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
      logprobs_.WriteChat(delta.logprobs, choices_[delta.index].cursor, json);
    }
  }

  void WritePrompt(const GenerationReader::PromptInfo& prompt,
                   JsonWriter& json) const {
    if (options_.return_token_ids) {
      json.Key("prompt_token_ids").Ints(prompt.tokens);
    }
    if (options_.prompt_logprobs) {
      logprobs_.WritePrompt(prompt, json.Key("prompt_logprobs"));
    }
  }

  std::unique_ptr<GenerationReader> generation_;
  std::function<void()> wake_;
  OpenAiReplyOptions options_;
  bool stream_;
  LogprobsWriter logprobs_;
  std::vector<Choice> choices_;
  std::string envelope_;  // The members that every document has.
  GenerationUpdate update_;
  size_t num_written_ = 0;  // Of update_.choices.
  bool head_sent_ = false;
  bool prompt_sent_ = false;
};

}  // namespace

std::unique_ptr<ReplySource> MakeOpenAiReply(
    std::unique_ptr<GenerationReader> generation, OpenAiReplyOptions options,
    const Tokenizer& tokenizer, std::function<void()> wake) {
  return std::make_unique<OpenAiReply>(std::move(generation), options,
                                       tokenizer, std::move(wake));
}

}  // namespace quire
