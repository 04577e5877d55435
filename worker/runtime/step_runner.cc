#include "worker/runtime/step_runner.h"

#include <algorithm>
#include <utility>

#include "common/status.h"

namespace quire {
namespace {

// Graphs take device memory, which the KV pool has left little of.
constexpr size_t kMaxGraphs = 160;

}  // namespace

StepRunner::StepRunner(ModelContext& context, const StepLimits& limits,
                       const SlotTable& slots, LanguageModel& model,
                       Drafter* drafter)
    : backend_(&context.backend()),
      slots_(slots),
      model_(&model),
      drafter_(drafter),
      rows_(context.arena().NewArray<BatchRow>(limits.max_sequences)),
      draft_rows_(context.arena().NewArray<BatchRow>(limits.max_sequences)),
      scored_tokens_(context.arena().NewArray<int32_t>(limits.max_tokens)),
      outputs_(StepOutputs::OnDevice(context.arena(), limits)) {
  Arena& arena = context.arena();
  arrays_ = {.spans = arena.NewArray<SequenceSpan>(limits.max_sequences),
             .tokens = arena.NewArray<int32_t>(limits.max_tokens),
             .positions = arena.NewArray<int32_t>(limits.max_tokens),
             .cache_indices = arena.NewArray<int32_t>(limits.max_tokens),
             .samples = arena.NewArray<SampleRow>(limits.max_samples),
             .sample_tokens = arena.NewArray<int32_t>(limits.max_samples)};
}

void StepRunner::AddInputs(const StepLayout& layout, Uploads& uploads) {
  uploads.Add(rows_, layout.rows);
  uploads.Add(draft_rows_, layout.draft_rows);
  uploads.Add(scored_tokens_, layout.scored_tokens);
}

absl::Status StepRunner::Run(const StepLayout& layout,
                             Communicator& communicator) {
  if (layout.rows.empty()) return absl::OkStatus();
  Graph* graph = nullptr;
  if (layout.graphed) {
    QUIRE_ASSIGN_OR_RETURN(graph, GraphFor(layout.shape, communicator));
  }
  if (graph != nullptr) {
    graph->Launch();
  } else {
    Compute(layout.shape, communicator,
            layout.scored_tokens.empty() ? nullptr : &layout);
  }
  if (layout.logprobs >= 0) {
    model_->head.sampler().Logprobs(
        {.logits = model_->head.logits(layout.shape.target.num_samples),
         .tokens = outputs_.sampled,
         .num_top = layout.logprobs,
         .out = outputs_.logprobs},
        communicator);
  }
  return backend_->device().status();
}

absl::StatusOr<Graph*> StepRunner::GraphFor(const StepShape& shape,
                                            Communicator& communicator) {
  if (const auto found = graphs_.find(shape); found != graphs_.end()) {
    return found->second.get();
  }
  if (graphs_.size() >= kMaxGraphs) return nullptr;
  QUIRE_ASSIGN_OR_RETURN(auto graph, backend_->device().Capture([&] {
    Compute(shape, communicator, nullptr);
  }));
  return graphs_.emplace(shape, std::move(graph)).first->second.get();
}

void StepRunner::Compute(const StepShape& shape, Communicator& communicator,
                         const StepLayout* scoring) {
  Batch batch = arrays_;
  const Pass pass{slots_, batch, communicator};
  if (shape.draft.num_sequences > 0) {
    batch.shape = shape.draft;
    batch.rows = draft_rows_;
    drafter_->Draft(pass, rows_);
  }

  batch.shape = shape.target;
  batch.rows = rows_;
  DecoderStack& stack = model_->stack;
  backend_->steps().Prepare(slots_, batch, kNone);
  stack.PlanAttention(pass);
  model_->embedding.Run(backend_->layers(), pass, stack.input(batch));
  Matrix hidden =
      stack.Forward(pass, drafter_ == nullptr ? Taps{} : drafter_->taps(),
                    /*all_tokens=*/scoring != nullptr);
  if (drafter_ != nullptr) drafter_->Observe(pass);
  if (scoring != nullptr) {
    ScorePrompts(*scoring, hidden, communicator);
    hidden = stack.SelectSamples(batch, hidden);
  }

  if (hidden.rows > 0) {
    model_->head.sampler().Sample(slots_,
                                  {.logits = model_->head.Logits(hidden),
                                   .rows = batch.samples,
                                   .stages = shape.stages,
                                   .tokens = outputs_.sampled},
                                  communicator);
  }
  backend_->steps().Commit(slots_, batch, outputs_.sampled, outputs_.outcomes);
}

// In pieces, so that the logits need no more room than sampling does.
void StepRunner::ScorePrompts(const StepLayout& layout, const Matrix& hidden,
                              Communicator& communicator) {
  Head& head = model_->head;
  for (size_t i = 0; i < layout.reports.size(); ++i) {
    const RowReport& report = layout.reports[i];
    const int end = layout.rows[i].first_token + report.num_scored;
    for (int first = layout.rows[i].first_token; first < end;
         first += head.max_rows()) {
      const int count = std::min(head.max_rows(), end - first);
      head.sampler().Logprobs({.logits = head.Logits(hidden.Rows(first, count)),
                               .tokens = scored_tokens_ + first,
                               .num_top = report.prompt_logprobs,
                               .out = outputs_.prompt_logprobs + first},
                              communicator);
    }
  }
}

}  // namespace quire
