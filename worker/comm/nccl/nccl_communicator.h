#ifndef QUIRE_WORKER_COMM_NCCL_NCCL_COMMUNICATOR_H_
#define QUIRE_WORKER_COMM_NCCL_NCCL_COMMUNICATOR_H_

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/communicator.h"
#include "kernels/device.h"
#include "worker/comm/rendezvous.h"

namespace quire {

// Blocks until the peers have joined and are connected, so that collectives can
// be captured at once.
absl::StatusOr<std::unique_ptr<Communicator>> CreateNcclCommunicator(
    int rank, int size, Device& device, Rendezvous& rendezvous);

}  // namespace quire

#endif  // QUIRE_WORKER_COMM_NCCL_NCCL_COMMUNICATOR_H_
