#ifndef QUIRE_WORKER_COMM_GLOO_GLOO_COMMUNICATOR_H_
#define QUIRE_WORKER_COMM_GLOO_GLOO_COMMUNICATOR_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/communicator.h"
#include "worker/comm/rendezvous.h"

namespace quire {

// Listens for its peers on `address`, and blocks until they have joined.
absl::StatusOr<std::unique_ptr<Communicator>> CreateGlooCommunicator(
    int rank, int size, const std::string& address, Rendezvous& rendezvous);

}  // namespace quire

#endif  // QUIRE_WORKER_COMM_GLOO_GLOO_COMMUNICATOR_H_
