#ifndef QUIRE_KERNELS_CPU_SCRATCH_H_
#define QUIRE_KERNELS_CPU_SCRATCH_H_

#include <algorithm>
#include <cstdint>

#include "glog/logging.h"
#include "hwy/aligned_allocator.h"

namespace quire::cpu {

// Floats aligned for any vector, which grow on demand.
class Scratch {
 public:
  // The contents are unspecified, and earlier pointers may no longer be used.
  float* Reserve(int64_t count) {
    if (count > capacity_) {
      capacity_ = std::max(count, capacity_ + capacity_ / 2);
      floats_ = hwy::AllocateAligned<float>(capacity_);
      CHECK(floats_ != nullptr) << "Out of memory";
    }
    return floats_.get();
  }

 private:
  hwy::AlignedFreeUniquePtr<float[]> floats_;
  int64_t capacity_ = 0;
};

}  // namespace quire::cpu

#endif  // QUIRE_KERNELS_CPU_SCRATCH_H_
