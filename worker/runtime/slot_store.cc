#include "worker/runtime/slot_store.h"

#include <algorithm>
#include <utility>

#include "common/integer_math.h"
#include "common/status.h"
#include "kernels/sampling_math.h"

namespace quire {
namespace {

bool AllBelow(const std::vector<int32_t>& ids, int limit) {
  return std::all_of(ids.begin(), ids.end(),
                     [=](int32_t id) { return id >= 0 && id < limit; });
}

SamplingStages StagesFor(const SamplingParams& params, int vocab_size) {
  const bool noise = params.temperature >= kGreedyTemperature;
  const bool bans = params.min_tokens > 0 && !params.stop_tokens.empty();
  return {.adjust = bans || !params.logit_bias.empty() ||
                    params.repetition_penalty != 1 ||
                    params.frequency_penalty != 0 ||
                    params.presence_penalty != 0,
          .noise = noise,
          .min_p = noise && params.min_p > 0,
          .top_k = noise && params.top_k > 0 && params.top_k < vocab_size,
          .top_p = noise && params.top_p < 1};
}

}  // namespace

SlotStore::SlotStore(Arena& arena, const WorkerOptions& options, int vocab_size,
                     AdapterStore adapters)
    : vocab_size_(vocab_size),
      slots_(options.max_num_seqs),
      adapters_(std::move(adapters)) {
  const int64_t count = options.max_num_seqs;
  const int32_t max_blocks = CeilDiv(options.max_model_len, options.block_size);
  table_ = {.sequences = arena.NewArray<SequenceState>(count),
            .sampling = arena.NewArray<SamplingState>(count),
            .tokens = arena.NewArray<int32_t>(count * options.max_model_len),
            .blocks = arena.NewArray<int32_t>(count * max_blocks),
            .biases = arena.NewArray<TokenBias>(count * kMaxLogitBiases),
            .stop_tokens = arena.NewArray<int32_t>(count * kMaxStopTokens),
            .max_model_len = options.max_model_len,
            .max_blocks = max_blocks,
            .block_size = options.block_size};
}

void SlotStore::Reset(int num_blocks) {
  num_blocks_ = num_blocks;
  adapters_.Reset();
  std::fill(slots_.begin(), slots_.end(), HostSlot{});
}

HostSlot* SlotStore::Find(int32_t slot) {
  const bool known =
      slot >= 0 && slot < std::ssize(slots_) && slots_[slot].occupied;
  return known ? &slots_[slot] : nullptr;
}

absl::Status SlotStore::Apply(const StepPlan& plan, Uploads& uploads) {
  for (const int32_t slot : plan.releases) {
    HostSlot* released = Find(slot);
    if (released == nullptr) {
      return InvalidArgument("slot ", slot, " is released but not occupied");
    }
    *released = {};
  }
  QUIRE_RETURN_IF_ERROR(adapters_.Load(plan.adapter_loads, uploads));
  for (const Admission& admission : plan.admissions) {
    QUIRE_RETURN_IF_ERROR(Annotate(
        Check(admission), Concat("admission to slot ", admission.slot)));
    Admit(admission, uploads);
  }
  for (const BlockGrant& grant : plan.grants) {
    QUIRE_RETURN_IF_ERROR(Grant(grant, uploads));
  }
  return absl::OkStatus();
}

absl::Status SlotStore::Check(const Admission& admission) const {
  const SamplingParams& params = admission.sampling;
  const int64_t length = std::ssize(admission.tokens);
  if (admission.slot < 0 || admission.slot >= std::ssize(slots_) ||
      slots_[admission.slot].occupied) {
    return InvalidArgument("the slot is not free");
  }
  if (admission.prompt_length < 1 || admission.prompt_length > length ||
      admission.num_computed < 0 || admission.num_computed >= length ||
      admission.max_length <= length ||
      admission.max_length > table_.max_model_len) {
    return InvalidArgument("lengths disagree: ", length, " tokens, prompt ",
                           admission.prompt_length, ", computed ",
                           admission.num_computed, ", limit ",
                           admission.max_length, " of ", table_.max_model_len);
  }
  if (params.logit_bias.size() > kMaxLogitBiases ||
      params.stop_tokens.size() > kMaxStopTokens ||
      std::max(params.logprobs, params.prompt_logprobs) > kMaxTopLogprobs) {
    return InvalidArgument("too many biases, stop tokens or logprobs");
  }
  const int num_virtual =
      adapters_.PromptAdapter(admission.prompt_adapter).rows.rows;
  if ((admission.prompt_adapter != kNone && num_virtual == 0) ||
      (admission.lora != kNone && !adapters_.HasLora(admission.lora))) {
    return InvalidArgument("an adapter is not loaded");
  }
  if (num_virtual >= admission.prompt_length) {
    return InvalidArgument("the prompt has only virtual tokens");
  }
  const bool biases_known =
      std::all_of(params.logit_bias.begin(), params.logit_bias.end(),
                  [&](const TokenBias& entry) {
                    return entry.token >= 0 && entry.token < vocab_size_;
                  });
  if (!biases_known || !AllBelow(admission.tokens, vocab_size_) ||
      !AllBelow(params.stop_tokens, vocab_size_)) {
    return InvalidArgument("a token is outside the vocabulary of ",
                           vocab_size_);
  }
  return absl::OkStatus();
}

void SlotStore::Admit(const Admission& admission, Uploads& uploads) {
  const int32_t slot = admission.slot;
  const SamplingParams& params = admission.sampling;
  HostSlot& host = slots_[slot];
  host = {.occupied = true,
          .stages = StagesFor(params, vocab_size_),
          .logprobs = params.logprobs,
          .prompt_logprobs = params.prompt_logprobs,
          .prompt_position = admission.num_computed,
          .virtual_tokens = adapters_.PromptAdapter(admission.prompt_adapter),
          .lora = admission.lora};
  if (params.prompt_logprobs >= 0) {
    host.prompt.assign(admission.tokens.begin(),
                       admission.tokens.begin() + admission.prompt_length);
  }

  uploads.Add(
      table_.sequences + slot,
      SequenceState{.length = static_cast<int32_t>(admission.tokens.size()),
                    .computed = admission.num_computed,
                    .prompt_length = admission.prompt_length,
                    .max_length = admission.max_length});
  uploads.Add(
      table_.sampling + slot,
      SamplingState{
          .noise_key = NoiseKey(params.seed, params.choice),
          .temperature = params.temperature,
          .top_k = host.stages.top_k ? params.top_k : 0,
          .top_p = params.top_p,
          .min_p = params.min_p,
          .repetition_penalty = params.repetition_penalty,
          .frequency_penalty = params.frequency_penalty,
          .presence_penalty = params.presence_penalty,
          .min_tokens = params.min_tokens,
          .num_biases = static_cast<int32_t>(params.logit_bias.size()),
          .num_stop_tokens = static_cast<int32_t>(params.stop_tokens.size())});
  uploads.Add(table_.TokensOf(slot), admission.tokens);
  uploads.Add(table_.BiasesOf(slot), params.logit_bias);
  uploads.Add(table_.StopTokensOf(slot), params.stop_tokens);
}

absl::Status SlotStore::Grant(const BlockGrant& grant, Uploads& uploads) {
  HostSlot* host = Find(grant.slot);
  if (host == nullptr) {
    return InvalidArgument("slot ", grant.slot,
                           " gets blocks but is not occupied");
  }
  if (std::ssize(grant.blocks) > table_.max_blocks - host->num_blocks) {
    return InvalidArgument("slot ", grant.slot, " gets more than ",
                           table_.max_blocks, " blocks");
  }
  if (!AllBelow(grant.blocks, num_blocks_)) {
    return InvalidArgument("slot ", grant.slot,
                           " gets a block outside the pool of ", num_blocks_);
  }
  uploads.Add(table_.BlocksOf(grant.slot) + host->num_blocks, grant.blocks);
  host->num_blocks += static_cast<int32_t>(grant.blocks.size());
  return absl::OkStatus();
}

}  // namespace quire
