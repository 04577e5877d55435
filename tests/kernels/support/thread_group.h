#ifndef QUIRE_TESTS_KERNELS_SUPPORT_THREAD_GROUP_H_
#define QUIRE_TESTS_KERNELS_SUPPORT_THREAD_GROUP_H_

#include <functional>
#include <vector>

#include "kernels/communicator.h"
#include "kernels/device.h"

namespace quire {

// Runs `work` as a tensor-parallel group in this process: rank i on a thread of
// its own, with devices[i], which must be distinct. Collectives pass through
// host memory, so they block and cannot be captured. A group of one gets
// SingleRank.
void RunRanks(const std::vector<Device*>& devices,
              const std::function<void(Communicator&)>& work);

}  // namespace quire

#endif  // QUIRE_TESTS_KERNELS_SUPPORT_THREAD_GROUP_H_
