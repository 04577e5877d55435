// A sink that gathers a request's events, and checks their order.

#ifndef QUIRE_TESTS_UNIT_ENGINE_REPLY_H_
#define QUIRE_TESTS_UNIT_ENGINE_REPLY_H_

#include <gtest/gtest.h>

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <vector>

#include "coordinator/engine/engine.h"

namespace quire {

// Read the fields only after Wait.
class Reply final : public OutputSink {
 public:
  explicit Reply(int32_t n) : choices(n) {}

  void OnPrompt(PromptOutput output) override {
    EXPECT_FALSE(prompt || status);
    prompt = std::move(output);
  }

  void OnOutput(ChoiceOutput output) override {
    const std::scoped_lock lock(mutex_);
    ChoiceOutput& whole = choices.at(output.index);
    EXPECT_FALSE(status);
    EXPECT_TRUE(prompt || output.tokens.empty());
    EXPECT_EQ(whole.finish_reason, FinishReason::kNone);
    output.text.insert(0, whole.text);
    output.tokens.insert(output.tokens.begin(), whole.tokens.begin(),
                         whole.tokens.end());
    output.logprobs.insert(output.logprobs.begin(), whole.logprobs.begin(),
                           whole.logprobs.end());
    whole = std::move(output);
    changed_.notify_all();
  }

  void OnFinish(const absl::Status& final_status,
                const Usage& final_usage) override {
    const std::scoped_lock lock(mutex_);
    EXPECT_FALSE(status);
    status = final_status;
    usage = final_usage;
    changed_.notify_all();
  }

  const absl::Status& Wait() {
    WaitFor([this] { return status.has_value(); });
    return *status;
  }

  void WaitForTokens(size_t count) {
    WaitFor([&] { return status || choices[0].tokens.size() >= count; });
  }

  RequestHandle handle = 0;
  std::optional<PromptOutput> prompt;
  std::vector<ChoiceOutput> choices;  // Each one's outputs, joined.
  std::optional<absl::Status> status;
  Usage usage;

 private:
  template <typename Condition>
  void WaitFor(const Condition& condition) {
    std::unique_lock lock(mutex_);
    if (changed_.wait_for(lock, std::chrono::minutes(2), condition)) return;
    ADD_FAILURE() << "the request hangs";
    std::abort();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace quire

#endif  // QUIRE_TESTS_UNIT_ENGINE_REPLY_H_
