#include "kernels/cpu/cpu_lora_ops.h"

#include "kernels/batch.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/vector_math.h"

namespace quire::cpu {
namespace {

class CpuLoraOps final : public LoraOps {
 public:
  explicit CpuLoraOps(LayerOps& layers) : layers_(&layers) {}

  void Add(const LoraArgs& args) override {
    for (int first = 0, end = 0; first < args.x.rows; first = end) {
      const int32_t slot = args.slots[first];
      while (end < args.x.rows && args.slots[end] == slot) ++end;
      if (slot == kNone) continue;
      AddRun(args.x.Rows(first, end - first), args.table, slot,
             args.projected.Rows(first, end - first));
    }
  }

  void AddGated(const LoraArgs& args, Activation activation,
                const Matrix& out) override {
    Add(args);
    for (int row = 0; row < out.rows; ++row) {
      const float* gate = args.projected.Row<float>(row);
      GateRow(gate, gate + out.cols, out.cols, activation, out.Row<float>(row));
    }
  }

 private:
  static Matrix Temporary(Scratch& scratch, int rows, int cols) {
    return {scratch.Reserve(int64_t{rows} * cols), DType::kFloat32, rows, cols,
            cols};
  }

  void AddRun(const Matrix& x, const LoraTable& table, int slot,
              const Matrix& projected) {
    const int rank = table.rank();
    const int stacked = table.num_parts * rank;
    const Matrix shrunk = Temporary(shrunk_, x.rows, stacked);
    const Matrix delta = Temporary(delta_, x.rows, table.outputs());
    layers_->Project(x, {table.a.Rows(slot * stacked, stacked)}, shrunk);
    for (int part = 0, first = 0; part < table.num_parts; ++part) {
      const int count = table.part_ends[part] - first;
      layers_->Project(shrunk.Cols(part * rank, rank),
                       {table.b.Rows(slot * table.outputs() + first, count)},
                       delta.Cols(first, count));
      first += count;
    }
    for (int row = 0; row < x.rows; ++row) {
      AddRow(delta.Row<float>(row), delta.cols, projected.Row<float>(row));
    }
  }

  LayerOps* layers_;
  Scratch shrunk_;
  Scratch delta_;
};

}  // namespace

std::unique_ptr<LoraOps> CreateLoraOps(LayerOps& layers) {
  return std::make_unique<CpuLoraOps>(layers);
}

}  // namespace quire::cpu
