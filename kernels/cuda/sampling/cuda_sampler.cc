#include "kernels/cuda/sampling/cuda_sampler.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "common/integer_math.h"
#include "common/status.h"
#include "kernels/cuda/sampling/passes.h"

namespace quire::cuda {
namespace {

constexpr int kMaxGroupRows = 256;

class CudaSampler final : public Sampler {
 public:
  CudaSampler(CudaDevice& device, const SamplerSpec& spec)
      : device_(device),
        vocab_(spec.vocab),
        num_ranks_(spec.num_ranks),
        group_rows_(std::clamp(spec.max_rows, 1, kMaxGroupRows)),
        adjusted_stride_(RoundUp(spec.vocab.count, kTileSize)) {}

  absl::Status AllocateScratch() {
    absl::Status status;
    const auto allocate = [&]<typename T>(T*& array, int64_t per_row) {
      auto buffer = device_.Allocate(group_rows_ * per_row * sizeof(T));
      status.Update(buffer.status());
      if (!buffer.ok()) return;
      array = static_cast<T*>(buffers_.emplace_back(*std::move(buffer)).get());
    };
    allocate(adjusted_, adjusted_stride_);
    allocate(tile_maxima_, adjusted_stride_ / kTileSize);
    allocate(peaks_, 1);
    allocate(draws_, 1);
    allocate(all_peaks_, num_ranks_);
    allocate(all_draws_, num_ranks_);
    allocate(cutoffs_, 1);
    allocate(histograms_, kRadixBins);
    allocate(chosen_, 1);
    allocate(parts_, 1);
    allocate(all_parts_, num_ranks_);
    return Annotate(status, "the sampler's scratch memory");
  }

  void Sample(const SlotTable& slots, const SampleArgs& args,
              Communicator& communicator) override {
    for (int first = 0; first < args.logits.rows; first += group_rows_) {
      SampleGroup({.logits = Group(args.logits, first),
                   .slots = slots,
                   .rows = args.rows + first,
                   .stages = args.stages,
                   .num_ranks = communicator.size(),
                   .peaks = peaks_,
                   .draws = draws_,
                   .cutoffs = cutoffs_,
                   .histograms = histograms_},
                  args.tokens + first, communicator);
    }
  }

  void Logprobs(const LogprobArgs& args, Communicator& communicator) override {
    for (int first = 0; first < args.logits.rows; first += group_rows_) {
      ScoreGroup({.logits = Group(args.logits, first),
                  .tokens = args.tokens + first,
                  .num_top = args.num_top,
                  .num_ranks = communicator.size(),
                  .chosen = chosen_,
                  .parts = parts_,
                  .out = args.out + first},
                 communicator);
    }
  }

 private:
  TiledLogits Group(const Matrix& logits, int first) const {
    return {.values = logits.Row<float>(first),
            .stride = logits.stride,
            .rows = std::min(group_rows_, logits.rows - first),
            .count = vocab_.count,
            .first_token = vocab_.first,
            .tile_maxima = tile_maxima_};
  }

  // Returns where the values of all ranks will be.
  template <typename T>
  static const T* Gather(Communicator& communicator, const T* own, T* all,
                         int count) {
    if (communicator.size() == 1) return own;
    communicator.AllGather(own, all, count * sizeof(T));
    return all;
  }

  void SampleGroup(SamplingPass pass, int32_t* tokens,
                   Communicator& communicator) {
    const int rows = pass.logits.rows;
    if (pass.stages.adjust) {
      LaunchAdjust(device_, pass, adjusted_, adjusted_stride_);
      pass.logits.values = adjusted_;
      pass.logits.stride = adjusted_stride_;
    }
    LaunchScan(device_, pass.logits, peaks_);
    pass.all_peaks = Gather(communicator, peaks_, all_peaks_, rows);
    if (pass.stages.noise) {
      if (pass.filtered()) FindCutoffs(device_, pass, communicator);
      LaunchDraw(device_, pass);
      pass.all_draws = Gather(communicator, draws_, all_draws_, rows);
    }
    LaunchFinish(device_, pass, tokens);
  }

  void ScoreGroup(LogprobPass pass, Communicator& communicator) {
    const int rows = pass.logits.rows;
    LaunchScan(device_, pass.logits, nullptr);
    LaunchPickChosen(device_, pass);
    // All ranks but one add zero bits.
    communicator.AllReduce(chosen_, rows, DType::kInt32);
    LaunchSummarize(device_, pass);
    pass.all_parts = Gather(communicator, parts_, all_parts_, rows);
    LaunchMergeParts(device_, pass);
  }

  CudaDevice& device_;
  const VocabShard vocab_;
  const int num_ranks_;
  const int group_rows_;
  const int64_t adjusted_stride_;

  std::vector<Buffer> buffers_;
  float* adjusted_ = nullptr;
  uint32_t* tile_maxima_ = nullptr;
  Candidate* peaks_ = nullptr;
  Candidate* draws_ = nullptr;
  Candidate* all_peaks_ = nullptr;
  Candidate* all_draws_ = nullptr;
  Cutoff* cutoffs_ = nullptr;
  uint64_t* histograms_ = nullptr;
  float* chosen_ = nullptr;
  LogprobPart* parts_ = nullptr;
  LogprobPart* all_parts_ = nullptr;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Sampler>> CreateSampler(
    CudaDevice& device, const SamplerSpec& spec) {
  const int64_t end = int64_t{spec.vocab.first} + spec.vocab.count;
  if (end > kMaxVocabulary) {
    return InvalidArgument("vocab_size is at least ", end,
                           ", and the CUDA sampler serves at most ",
                           kMaxVocabulary);
  }
  auto sampler = std::make_unique<CudaSampler>(device, spec);
  QUIRE_RETURN_IF_ERROR(sampler->AllocateScratch());
  return sampler;
}

}  // namespace quire::cuda
