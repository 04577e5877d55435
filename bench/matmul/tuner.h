#ifndef QUIRE_BENCH_MATMUL_TUNER_H_
#define QUIRE_BENCH_MATMUL_TUNER_H_

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "bench/matmul/step_chain.h"

namespace quire::cuda {

// Times PlanMatmul's choice for each projection beside the runners-up and
// cuBLAS. It times whole layers, since a plan changes how its neighbours
// overlap.
class Tuner {
 public:
  Tuner(CudaDevice& device, const StepChain& chain);

  void Tune(int tokens);

 private:
  using Choice = std::optional<MatmulPlan>;

  void KeepBest(Projection projection, const std::vector<Choice>& choices);
  void TuneTiles(Projection projection);
  void TuneRing(Projection projection);

  CudaDevice& device_;
  const StepChain& chain_;
  std::unique_ptr<LayerOps> ops_;  // Follows `choices_`.
  std::array<Choice, kNumProjections> choices_;
  int tokens_ = 0;
};

}  // namespace quire::cuda

#endif  // QUIRE_BENCH_MATMUL_TUNER_H_
