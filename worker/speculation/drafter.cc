#include "worker/speculation/drafter.h"

#include "common/status.h"
#include "worker/speculation/dflash.h"

namespace quire {
namespace {

class NgramDrafter final : public Drafter {
 public:
  explicit NgramDrafter(ModelContext& context) : context_(&context) {}

  void Draft(const Pass& pass, const BatchRow* verifying_rows) override {
    const SpeculationOptions& options = context_->options().speculation;
    context_->backend().steps().DraftNgrams(
        pass.slots, {.rows = verifying_rows,
                     .num_sequences = pass.batch.shape.num_sequences,
                     .min_match = options.ngram_min,
                     .max_match = options.ngram_max});
  }

 private:
  ModelContext* context_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Drafter>> Drafter::Load(ModelContext& context,
                                                       LanguageModel& target) {
  const SpeculationMethod method = context.options().speculation.method;
  if (method == SpeculationMethod::kNone) return nullptr;
  if (method == SpeculationMethod::kNgram) {
    return std::make_unique<NgramDrafter>(context);
  }
  auto drafter = LoadDFlash(context, target);
  QUIRE_RETURN_IF_ERROR(Annotate(drafter.status(), "the drafter"));
  return drafter;
}

}  // namespace quire
