// What the machine, and the container around this process, allow it to use.

#ifndef QUIRE_KERNELS_CPU_HOST_LIMITS_H_
#define QUIRE_KERNELS_CPU_HOST_LIMITS_H_

#include <filesystem>
#include <optional>

#include "kernels/device.h"

namespace quire::cpu {

// Both read /proc and /sys/fs/cgroup (version 1 or 2) under `root`.

// The tightest CPU quota, rounded up to whole cores.
std::optional<int> CoreQuota(const std::filesystem::path& root);
// Fills `total` and `free`. The page cache counts as free.
MemoryUsage HostMemory(const std::filesystem::path& root);

}  // namespace quire::cpu

#endif  // QUIRE_KERNELS_CPU_HOST_LIMITS_H_
