#ifndef QUIRE_KERNELS_SINGLE_RANK_H_
#define QUIRE_KERNELS_SINGLE_RANK_H_

#include <cstdint>
#include <cstdlib>

#include "kernels/communicator.h"

namespace quire {

// A group of one. Ops see its size and read their own values in place of a
// gather, so it never has to copy.
class SingleRank final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  absl::Status status() override { return absl::OkStatus(); }
  void AllReduce(void* /*data*/, int64_t /*count*/, DType /*dtype*/) override {}
  void AllGather(const void* /*own*/, void* /*all*/,
                 int64_t /*bytes*/) override {
    std::abort();
  }
  void Abort() override {}
};

}  // namespace quire

#endif  // QUIRE_KERNELS_SINGLE_RANK_H_
