#ifndef QUIRE_KERNELS_CPU_CPU_BACKEND_H_
#define QUIRE_KERNELS_CPU_CPU_BACKEND_H_

#include <memory>

#include "kernels/backend.h"

namespace quire {

// Ops run before they return, on `num_threads` threads counting the caller's.
// Activations are float32. A row's bits depend on neither the rest of its batch
// nor the number of threads.
std::unique_ptr<Backend> CreateCpuBackend(int num_threads);

// The cores that this process may use, by its affinity mask and cgroup quota.
int AvailableCores();

}  // namespace quire

#endif  // QUIRE_KERNELS_CPU_CPU_BACKEND_H_
