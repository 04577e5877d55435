#include "coordinator/engine/generation.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <string>
#include <utility>

#include "common/status.h"

namespace quire {
namespace {

double Seconds(Time from, Time to) {
  return std::chrono::duration<double>(to - from).count();
}

std::vector<int32_t> SortedUnion(std::vector<int32_t> tokens,
                                 std::span<const int32_t> more) {
  tokens.insert(tokens.end(), more.begin(), more.end());
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  return tokens;
}

bool Contains(const std::vector<int32_t>& tokens, int32_t token) {
  return std::ranges::find(tokens, token) != tokens.end();
}

absl::Status CheckAdapters(const GenerationRequest& request,
                           const SchedulerOptions& limits) {
  if (request.lora && (!request.lora->is_lora() || limits.max_loras == 0)) {
    return InvalidArgument("the adapter cannot be served as a LoRA");
  }
  if (!request.prompt_adapter) return absl::OkStatus();
  if (request.prompt_adapter->is_lora() || limits.max_prompt_adapters == 0) {
    return InvalidArgument("the adapter cannot be served as a prompt adapter");
  }
  const int32_t num_virtual = request.prompt_adapter->num_virtual_tokens;
  if (std::ssize(request.prompt) + num_virtual >= limits.max_model_len) {
    return InvalidArgument("the prompt's ", request.prompt.size(),
                           " tokens and the adapter's ", num_virtual,
                           " virtual tokens leave no room in a context of ",
                           limits.max_model_len);
  }
  return absl::OkStatus();
}

// The prompt as the workers take it: see Admission.
std::vector<int32_t> WithPlaceholders(const GenerationRequest& request) {
  std::vector<int32_t> tokens(NumVirtualTokens(request.prompt_adapter),
                              request.prompt.front());
  tokens.insert(tokens.end(), request.prompt.begin(), request.prompt.end());
  return tokens;
}

KeyChain RootKeys(const GenerationRequest& request) {
  std::string digests;
  if (request.prompt_adapter) digests = request.prompt_adapter->digest;
  if (request.lora) digests += Concat("+", request.lora->digest);
  return {digests, request.cache_salt,
          NumVirtualTokens(request.prompt_adapter)};
}

}  // namespace

absl::Status Generation::Check(const GenerationRequest& request,
                               const EngineOptions& options) {
  const int32_t max_model_len = options.scheduler.max_model_len;
  if (request.prompt.empty() || std::ssize(request.prompt) >= max_model_len) {
    return InvalidArgument("prompt must have from 1 to ", max_model_len - 1,
                           " tokens, but has ", request.prompt.size());
  }
  if (request.n < 1 || request.n > kMaxChoices) {
    return InvalidArgument("n must be from 1 to ", kMaxChoices);
  }
  if (request.max_tokens < 0) {
    return InvalidArgument("max_tokens must not be negative");
  }
  if (SortedUnion(request.stop_token_ids, options.eos_tokens).size() >
      kMaxStopTokens) {
    return InvalidArgument("stop_token_ids may have at most ", kMaxStopTokens,
                           " ids, counting the model's EOS ids");
  }
  return CheckAdapters(request, options.scheduler);
}

Generation::Generation(const GenerationContext& context, RequestHandle handle,
                       GenerationRequest request,
                       std::shared_ptr<OutputSink> sink)
    : context_(context),
      handle_(handle),
      request_(std::move(request)),
      sink_(std::move(sink)),
      prompt_keys_(RootKeys(request_)),
      choices_(request_.n),
      num_open_(request_.n),
      usage_{.prompt_tokens = static_cast<int32_t>(request_.prompt.size())} {
  const SchedulerOptions& limits = context.options.scheduler;
  request_.max_tokens =
      std::min(request_.max_tokens, limits.max_model_len - prompt_length());
  if (limits.enable_prefix_caching) {
    prompt_keys_.Extend(WithPlaceholders(request_), limits.block_size);
  }
}

Sequence Generation::MakeSequence(int32_t choice) const {
  // As in vLLM, min_tokens holds EOS back even where EOS would end nothing.
  const std::vector<int32_t> stops_and_eos =
      SortedUnion(request_.stop_token_ids, context_.options.eos_tokens);
  Sequence sequence{
      .id = SequenceIdOf(handle_, choice),
      .priority = request_.priority,
      .tokens = WithPlaceholders(request_),
      .prompt_length = prompt_length(),
      .max_length = prompt_length() + std::max(request_.max_tokens, 1),
      .sampling = request_.sampling,
      .end_tokens = request_.ignore_eos
                        ? SortedUnion(request_.stop_token_ids, {})
                        : stops_and_eos,
      .keys = prompt_keys_,
      .prompt_adapter = request_.prompt_adapter,
      .lora = request_.lora};
  SamplingParams& sampling = sequence.sampling;
  sampling.choice = choice;
  sampling.stop_tokens.clear();
  if (sampling.min_tokens > 0) sampling.stop_tokens = stops_and_eos;
  if (choice > 0) sampling.prompt_logprobs = -1;
  return sequence;
}

void Generation::OnScheduled(int32_t choice, int replica, Time now) {
  choices_[choice].scheduled = now;
  choices_[choice].replica = replica;
}

ChoiceOutput Generation::Digest(SequenceUpdate update, int replica, Time now) {
  ChoiceOutput output{.index = ChoiceOf(update.id)};
  Choice& choice = choices_[output.index];
  RecordTiming(choice, replica, now);
  if (!begun_) {
    begun_ = true;
    usage_.cached_tokens = update.cached_tokens;
    sink_->OnPrompt({update.cached_tokens, std::move(update.prompt_logprobs)});
  }
  if (!choice.text && context_.tokenizer != nullptr) {
    choice.text.emplace(*context_.tokenizer, request_);
  }
  if (request_.max_tokens == 0) {
    output.finish_reason = FinishReason::kLength;
  } else {
    AppendTokens(choice, std::move(update), output);
  }
  usage_.completion_tokens += std::ssize(output.tokens);
  if (output.finish_reason != FinishReason::kNone) Close(choice, output, now);
  return output;
}

void Generation::RecordTiming(Choice& choice, int replica, Time now) const {
  if (EngineObserver* observer = context_.observer; observer != nullptr) {
    if (choice.first_token) {
      observer->OnNextTokens(replica, Seconds(choice.last_token, now));
    } else {
      observer->OnFirstToken(replica, Seconds(request_.arrival, now));
    }
  }
  if (!choice.first_token) choice.first_token = now;
  choice.last_token = now;
  choice.replica = replica;
}

// One token at a time, so that nothing depends on how steps group them.
void Generation::AppendTokens(Choice& choice, SequenceUpdate update,
                              ChoiceOutput& output) const {
  const bool ends_on_token = update.end == SequenceEnd::kEndToken;
  size_t kept = 0;
  while (kept < update.tokens.size() && !output.stop_string) {
    const int32_t token = update.tokens[kept++];
    const bool may_stop = ++choice.num_tokens > request_.sampling.min_tokens;
    const bool hidden = ends_on_token && kept == update.tokens.size() &&
                        !request_.include_stop_str_in_output;
    if (choice.text && !hidden) choice.text->Push(token, may_stop, output);
  }
  output.tokens = std::move(update.tokens);
  output.tokens.resize(kept);
  output.logprobs = std::move(update.logprobs);
  output.logprobs.resize(std::min(kept, output.logprobs.size()));
  if (output.stop_string) return;
  if (update.end == SequenceEnd::kLength) {
    output.finish_reason = FinishReason::kLength;
  } else if (ends_on_token) {
    output.finish_reason = FinishReason::kStop;
    const int32_t last = output.tokens.back();
    if (request_.ignore_eos || !Contains(context_.options.eos_tokens, last)) {
      output.stop_token = last;
    }
  }
}

void Generation::Close(Choice& choice, ChoiceOutput& output, Time now) {
  if (choice.text) choice.text->Finish(output);
  choice.text.reset();
  choice.open = false;
  --num_open_;
  if (context_.observer == nullptr) return;
  const Time scheduled = choice.scheduled.value_or(now);
  const Time first = choice.first_token.value_or(scheduled);
  std::optional<int32_t> longest;
  if (num_open_ == 0) {
    longest =
        std::ranges::max_element(choices_, {}, &Choice::num_tokens)->num_tokens;
  }
  context_.observer->OnFinished(
      choice.replica,
      {.reason = output.finish_reason,
       .prompt_tokens = usage_.prompt_tokens,
       .cached_tokens = usage_.cached_tokens,
       .generation_tokens = choice.num_tokens,
       .max_tokens = request_.max_tokens,
       .n = request_.n,
       .longest_choice_tokens = longest,
       .queue_seconds = Seconds(request_.arrival, scheduled),
       .prefill_seconds = Seconds(scheduled, first),
       .decode_seconds =
           choice.first_token ? Seconds(first, choice.last_token) : 0,
       .total_seconds = Seconds(request_.arrival, now)});
}

void Generation::Finish(const absl::Status& status, Time now) {
  // A client that leaves is counted as an abort, not as a server's error.
  const bool aborted = status.ok() || absl::IsCancelled(status);
  for (int32_t i = 0; i < request_.n; ++i) {
    if (!choices_[i].open) continue;
    ChoiceOutput output{
        .index = i,
        .finish_reason = aborted ? FinishReason::kAbort : FinishReason::kNone};
    Close(choices_[i], output, now);
    if (status.ok()) Deliver(std::move(output));
  }
  sink_->OnFinish(status, usage_);
}

}  // namespace quire
