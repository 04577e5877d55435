#ifndef QUIRE_KERNELS_CPU_GATHER_H_
#define QUIRE_KERNELS_CPU_GATHER_H_

#include <vector>

#include "kernels/communicator.h"

namespace quire::cpu {

// Every rank's `own`, one after another. After a failure the result still has
// only valid elements, so they are safe to index with.
template <typename T>
std::vector<T> GatherFromRanks(Communicator& communicator,
                               const std::vector<T>& own) {
  if (communicator.size() == 1) return own;
  std::vector<T> all(own.size() * communicator.size());
  communicator.AllGather(own.data(), all.data(), own.size() * sizeof(T));
  if (!communicator.status().ok()) all.assign(all.size(), T{});
  return all;
}

}  // namespace quire::cpu

#endif  // QUIRE_KERNELS_CPU_GATHER_H_
