#include "kernels/layer_ops.h"

namespace quire {

void LayerOps::ProjectQkv(const Matrix& x, const Linear& linear,
                          const QkNormRopeStoreArgs& args) {
  Project(x, linear, args.qkv);
  QkNormRopeStore(args);
}

void LayerOps::ProjectAddRmsNorm(const Matrix& x, const Linear& linear,
                                 Communicator& communicator,
                                 const AddRmsNormArgs& args) {
  Project(x, linear, args.branch);
  AllReduce(communicator, args.branch);
  AddRmsNorm(args);
}

void AllReduce(Communicator& communicator, const Matrix& matrix) {
  if (communicator.size() == 1 || matrix.rows == 0) return;
  communicator.AllReduce(matrix.data, int64_t{matrix.rows} * matrix.cols,
                         matrix.dtype);
}

}  // namespace quire
