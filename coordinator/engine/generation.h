// One accepted request: turns its sequences' tokens into its sink's events.

#ifndef QUIRE_COORDINATOR_ENGINE_GENERATION_H_
#define QUIRE_COORDINATOR_ENGINE_GENERATION_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "coordinator/engine/choice_text.h"
#include "coordinator/engine/engine.h"
#include "coordinator/scheduler/sequence.h"

namespace quire {

using Time = std::chrono::steady_clock::time_point;

// A sequence's id is its request's handle, followed by its choice.
inline constexpr int32_t kMaxChoices = 1 << 16;
constexpr SequenceId SequenceIdOf(RequestHandle handle, int32_t choice) {
  return (handle * kMaxChoices) + choice;
}
constexpr RequestHandle HandleOf(SequenceId id) { return id / kMaxChoices; }
constexpr int32_t ChoiceOf(SequenceId id) {
  return static_cast<int32_t>(id % kMaxChoices);
}

// What generations share. It outlives them.
struct GenerationContext {
  EngineOptions options;
  const Tokenizer* tokenizer = nullptr;
  EngineObserver* observer = nullptr;
};

// Built by the submitting thread, then used by the output thread alone.
class Generation {
 public:
  // Checks the parts of a request's contract that the scheduler relies on.
  static absl::Status Check(const GenerationRequest& request,
                            const EngineOptions& options);

  Generation(const GenerationContext& context, RequestHandle handle,
             GenerationRequest request, std::shared_ptr<OutputSink> sink);

  // The sequence that computes a choice. Only choice 0 scores the prompt, so
  // the others must wait until the request has `begun`.
  Sequence MakeSequence(int32_t choice) const;

  void OnScheduled(int32_t choice, int replica, Time now);

  // Takes an update of an open choice, as far as it goes before a stop string.
  // The result is for Deliver.
  ChoiceOutput Digest(SequenceUpdate update, int replica, Time now);
  void Deliver(ChoiceOutput output) { sink_->OnOutput(std::move(output)); }

  // Sends the final event. Open choices are aborted first, if `status` is OK.
  void Finish(const absl::Status& status, Time now);

  RequestHandle handle() const { return handle_; }
  const GenerationRequest& request() const { return request_; }
  bool begun() const { return begun_; }  // Whether the prompt is computed.
  bool IsOpen(int32_t choice) const { return choices_[choice].open; }
  bool has_open_choices() const { return num_open_ > 0; }

 private:
  struct Choice {
    std::optional<ChoiceText> text;  // Made with the first token.
    bool open = true;
    int32_t num_tokens = 0;
    int replica = 0;
    std::optional<Time> scheduled;
    std::optional<Time> first_token;
    Time last_token;
  };

  // With any virtual tokens.
  int32_t prompt_length() const {
    return NumVirtualTokens(request_.prompt_adapter) + usage_.prompt_tokens;
  }
  void RecordTiming(Choice& choice, int replica, Time now) const;
  void AppendTokens(Choice& choice, SequenceUpdate update,
                    ChoiceOutput& output) const;
  void Close(Choice& choice, ChoiceOutput& output, Time now);

  const GenerationContext& context_;
  RequestHandle handle_;
  GenerationRequest request_;
  std::shared_ptr<OutputSink> sink_;
  KeyChain prompt_keys_;
  std::vector<Choice> choices_;
  int32_t num_open_;
  bool begun_ = false;
  Usage usage_;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_ENGINE_GENERATION_H_
