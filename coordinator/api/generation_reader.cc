#include "coordinator/api/generation_reader.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <mutex>
#include <random>
#include <utility>

#include "common/status.h"

namespace quire {
namespace {

template <typename T>
void MoveToEnd(std::vector<T>& from, std::vector<T>& to) {
  to.insert(to.end(), std::make_move_iterator(from.begin()),
            std::make_move_iterator(from.end()));
}

void Merge(ChoiceOutput& later, ChoiceOutput& earlier) {
  MoveToEnd(later.tokens, earlier.tokens);
  MoveToEnd(later.logprobs, earlier.logprobs);
  earlier.text += later.text;
  earlier.finish_reason = later.finish_reason;
  earlier.stop_token = later.stop_token;
  earlier.stop_string = std::move(later.stop_string);
}

size_t SizeInBytes(const ChoiceOutput& output) {
  size_t bytes = output.text.size() + output.tokens.size() * sizeof(int32_t);
  for (const PositionLogprobs& position : output.logprobs) {
    bytes += sizeof(position) + position.top.size() * sizeof(TokenLogprob);
  }
  return bytes;
}

}  // namespace

uint64_t RandomBits() {
  thread_local std::mt19937_64 generator = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  return generator();
}

std::string RandomId(std::string_view prefix) {
  return Concat(prefix, absl::Hex(RandomBits(), absl::kZeroPad16),
                absl::Hex(RandomBits(), absl::kZeroPad16));
}

std::string_view FinishReasonName(const ChoiceDelta& delta) {
  if (delta.finish_reason == FinishReason::kLength) return "length";
  if (delta.finish_reason == FinishReason::kAbort) return "abort";
  return delta.stopped_for_tools ? "tool_calls" : "stop";
}

// Shared with the engine, whose events may outlive the GenerationReader.
class GenerationReader::Mailbox {
 public:
  using Prompts = std::vector<std::pair<size_t, PromptOutput>>;

  Mailbox(bool stream, std::function<void()> wake)
      : stream_(stream), wake_(std::move(wake)) {}

  void Open(size_t num_prompts, size_t num_choices) {
    unfinished_prompts_ = num_prompts;
    positions_.assign(num_choices, kAbsent);
  }

  void Close() {
    const std::lock_guard lock(mutex_);
    wake_ = nullptr;
  }

  void AddPrompt(size_t prompt, PromptOutput output) {
    const std::lock_guard lock(mutex_);
    prompts_.emplace_back(prompt, std::move(output));
  }

  // False if the request has failed, so that its work is in vain.
  bool AddOutput(ChoiceOutput output) {
    const std::lock_guard lock(mutex_);
    if (stream_ && !end_ && unread_bytes_ > kMaxUnreadBytes) {
      end_ = absl::ResourceExhaustedError(Concat("the client is more than ",
                                                 kMaxUnreadBytes,
                                                 " bytes behind its stream"));
      Wake();
    }
    if (end_) return false;
    unread_bytes_ += SizeInBytes(output);
    int32_t& position = positions_[output.index];
    if (position == kAbsent) {
      position = static_cast<int32_t>(choices_.size());
      choices_.push_back({std::move(output)});
    } else {
      Merge(output, choices_[position]);
    }
    if (stream_) Wake();
    return true;
  }

  // The first failure ends the whole request.
  void FinishPrompt(const absl::Status& status) {
    const std::lock_guard lock(mutex_);
    if (end_ || (status.ok() && --unfinished_prompts_ > 0)) return;
    end_ = status;
    Wake();
  }

  Prompts Take(GenerationUpdate& update) {
    update.choices.clear();
    const std::lock_guard lock(mutex_);
    woken_ = false;
    update.end = end_;
    if (!stream_ && !end_) return {};
    for (const ChoiceDelta& choice : choices_) {
      positions_[choice.index] = kAbsent;
    }
    update.choices.swap(choices_);
    unread_bytes_ = 0;
    return std::exchange(prompts_, {});
  }

 private:
  static constexpr int32_t kAbsent = -1;

  void Wake() {
    if (wake_ && !std::exchange(woken_, true)) wake_();
  }

  const bool stream_;
  std::mutex mutex_;  // Guards the rest.
  std::function<void()> wake_;
  bool woken_ = false;
  Prompts prompts_;
  std::vector<ChoiceDelta> choices_;
  std::vector<int32_t> positions_;  // Of each choice in choices_.
  size_t unread_bytes_ = 0;
  size_t unfinished_prompts_ = 0;
  std::optional<absl::Status> end_;
};

// Receives the events of one prompt.
class GenerationReader::Sink final : public OutputSink {
 public:
  Sink(Engine& engine, std::shared_ptr<Mailbox> mailbox, size_t prompt,
       int32_t n)
      : engine_(engine),
        mailbox_(std::move(mailbox)),
        prompt_(prompt),
        first_choice_(static_cast<int32_t>(prompt) * n) {}

  void set_handle(RequestHandle handle) { handle_ = handle; }

  void OnPrompt(PromptOutput output) override {
    mailbox_->AddPrompt(prompt_, std::move(output));
  }

  void OnOutput(ChoiceOutput output) override {
    output.index += first_choice_;
    if (mailbox_->AddOutput(std::move(output))) return;
    engine_.Cancel(handle_, absl::CancelledError("the request has failed"));
  }

  void OnFinish(const absl::Status& status, const Usage& /*usage*/) override {
    mailbox_->FinishPrompt(status);
  }

 private:
  Engine& engine_;
  std::shared_ptr<Mailbox> mailbox_;
  size_t prompt_;
  int32_t first_choice_;
  std::atomic<RequestHandle> handle_ = 0;
};

GenerationReader::GenerationReader(Engine& engine, Settings settings,
                                   std::function<void()> wake)
    : engine_(engine),
      settings_(std::move(settings)),
      mailbox_(std::make_shared<Mailbox>(settings_.stream, std::move(wake))) {}

GenerationReader::~GenerationReader() {
  mailbox_->Close();
  for (const RequestHandle handle : handles_) {
    engine_.Cancel(handle, absl::CancelledError("the client has left"));
  }
}

absl::Status GenerationReader::Submit(std::vector<Submission> submissions) {
  choices_.resize(submissions.size() * settings_.n);
  mailbox_->Open(submissions.size(), choices_.size());
  for (Submission& submission : submissions) {
    const size_t prompt = prompts_.size();
    for (size_t i = 0; i < submission.parsers.size(); ++i) {
      choices_[prompt * settings_.n + i].parser =
          std::move(submission.parsers[i]);
    }
    prompts_.push_back({submission.request.prompt, std::move(submission.echo)});
    usage_.prompt_tokens += static_cast<int32_t>(prompts_.back().tokens.size());
    auto sink = std::make_shared<Sink>(engine_, mailbox_, prompt, settings_.n);
    QUIRE_ASSIGN_OR_RETURN(const RequestHandle handle,
                           engine_.Submit(std::move(submission.request), sink));
    sink->set_handle(handle);
    handles_.push_back(handle);
  }
  return absl::OkStatus();
}

void GenerationReader::Read(GenerationUpdate& update) {
  for (auto& [prompt, output] : mailbox_->Take(update)) {
    usage_.cached_tokens += output.cached_tokens;
    prompts_[prompt].output = std::move(output);
  }
  if (update.end && update.end->ok()) handles_.clear();
  std::sort(update.choices.begin(), update.choices.end(),
            [](const auto& a, const auto& b) { return a.index < b.index; });
  for (ChoiceDelta& delta : update.choices) {
    Choice& choice = choices_[delta.index];
    delta.first = !std::exchange(choice.started, true);
    usage_.completion_tokens += static_cast<int64_t>(delta.tokens.size());
    if (choice.parser) SplitReply(*choice.parser, delta);
  }
}

void GenerationReader::SplitReply(ReplyParser& parser,
                                  ChoiceDelta& delta) const {
  ReplyDelta parts = parser.Push(delta.text);
  if (delta.finish_reason != FinishReason::kNone) parts.Append(parser.Finish());
  delta.text = std::move(parts.content);
  if (settings_.include_reasoning) delta.reasoning = std::move(parts.reasoning);
  for (ToolCall& call : parts.tool_calls) {
    if (call.index > 0 && !settings_.parallel_tool_calls) break;
    delta.tool_calls.push_back({RandomId("call_"), std::move(call)});
  }
  delta.stopped_for_tools = delta.finish_reason == FinishReason::kStop &&
                            parser.tool_call_count() > 0;
}

}  // namespace quire
