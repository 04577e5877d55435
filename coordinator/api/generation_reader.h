// A running request, as a protocol reads it: the one path that output takes to
// every client, streamed or not.

#ifndef QUIRE_COORDINATOR_API_GENERATION_READER_H_
#define QUIRE_COORDINATOR_API_GENERATION_READER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "coordinator/engine/engine.h"
#include "coordinator/text/reply_parser.h"

namespace quire {

// A stream whose reader is this far behind is ended.
inline constexpr size_t kMaxUnreadBytes = size_t{8} << 20;

// `prefix` and 32 random hexadecimal digits.
std::string RandomId(std::string_view prefix);
uint64_t RandomBits();

struct IdentifiedToolCall {
  std::string id;
  ToolCall call;
};

// What is new in one choice. Its index counts across the request's prompts, and
// its text is without reasoning and tool calls.
struct ChoiceDelta : ChoiceOutput {
  bool first = false;  // Nothing of this choice was read before.
  std::string reasoning;
  std::vector<IdentifiedToolCall> tool_calls;
  bool stopped_for_tools = false;  // Refines FinishReason::kStop.
};

// "stop", "length", "tool_calls" or "abort", for a choice that has finished.
std::string_view FinishReasonName(const ChoiceDelta& delta);

struct GenerationUpdate {
  std::vector<ChoiceDelta> choices;  // Each at most once, in order of index.
  std::optional<absl::Status> end;   // Set in the last update.
};

// The engine's events pile up here, merged by choice, until the protocol is
// ready to write. So the engine never waits, and a slow reader gets fewer and
// larger pieces. Not thread-safe. Destruction cancels what is unfinished.
class GenerationReader {
 public:
  struct Settings {
    std::string id;
    std::string model;
    int32_t n = 1;
    // If false, there is one update, with every choice whole.
    bool stream = false;
    bool parallel_tool_calls = true;
    bool include_reasoning = true;
  };

  struct PromptInfo {
    std::vector<int32_t> tokens;
    std::string echo;  // Its text, if the request has `echo`.
    // Valid once a choice of this prompt has been read.
    PromptOutput output;
  };

  // `wake` says that Read has something new. It runs on the engine's output
  // thread, must neither block nor call this object, and is not called again
  // before the next Read, nor after destruction.
  GenerationReader(Engine& engine, Settings settings,
                   std::function<void()> wake);
  GenerationReader(const GenerationReader&) = delete;
  GenerationReader& operator=(const GenerationReader&) = delete;
  ~GenerationReader();

  struct Submission {
    GenerationRequest request;
    std::string echo;
    std::vector<ReplyParser> parsers;  // None, or one for each choice.
  };
  // Call once, with every prompt.
  absl::Status Submit(std::vector<Submission> submissions);

  // Replaces `update` with what is new, which may be nothing. Requires that the
  // last update has not been read.
  void Read(GenerationUpdate& update);

  const Settings& settings() const { return settings_; }
  const PromptInfo& prompt_of(int32_t choice) const {
    return prompts_[choice / settings_.n];
  }
  size_t num_choices() const { return choices_.size(); }
  // Over all prompts, and the tokens read so far.
  const Usage& usage() const { return usage_; }

 private:
  class Mailbox;
  class Sink;

  struct Choice {
    bool started = false;
    std::optional<ReplyParser> parser;
  };

  void SplitReply(ReplyParser& parser, ChoiceDelta& delta) const;

  Engine& engine_;
  Settings settings_;
  std::shared_ptr<Mailbox> mailbox_;
  std::vector<RequestHandle> handles_;
  std::vector<PromptInfo> prompts_;
  std::vector<Choice> choices_;
  Usage usage_;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_GENERATION_READER_H_
