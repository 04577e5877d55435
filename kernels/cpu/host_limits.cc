#include "kernels/cpu/host_limits.h"

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "common/integer_math.h"

namespace quire::cpu {
namespace {

using std::filesystem::path;

// The `index`th number of a file. Zero if it is missing or "max".
int64_t ReadNumber(const path& file, int index = 0) {
  std::ifstream in(file);
  int64_t value = 0;
  for (int i = 0; i <= index; ++i) in >> value;
  return in ? value : 0;
}

// The number after the word `key`, or zero.
int64_t ReadField(const path& file, const std::string& key) {
  std::ifstream in(file);
  int64_t value = 0;
  for (std::string word; in >> word;) {
    if (word == key && in >> value) break;
  }
  return value;
}

// This process's version 2 group and its ancestors, whose limits all apply.
std::vector<path> UnifiedGroups(const path& root) {
  std::vector<path> groups = {root / "sys/fs/cgroup"};
  std::ifstream in(root / "proc/self/cgroup");
  for (std::string line; std::getline(in, line);) {
    if (!line.starts_with("0::/")) continue;
    for (const path& name : path(line.substr(4))) {
      groups.push_back(groups.back() / name);
    }
  }
  return groups;
}

}  // namespace

std::optional<int> CoreQuota(const path& root) {
  std::optional<int> cores;
  const auto limit = [&](int64_t quota, int64_t period) {
    if (quota <= 0 || period <= 0) return;
    const int allowed = CeilDiv(quota, period);
    cores = std::min(allowed, cores.value_or(allowed));
  };
  for (const path& group : UnifiedGroups(root)) {
    limit(ReadNumber(group / "cpu.max"), ReadNumber(group / "cpu.max", 1));
  }
  const path legacy = root / "sys/fs/cgroup/cpu";
  limit(ReadNumber(legacy / "cpu.cfs_quota_us"),
        ReadNumber(legacy / "cpu.cfs_period_us"));
  return cores;
}

MemoryUsage HostMemory(const path& root) {
  const path meminfo = root / "proc/meminfo";
  MemoryUsage usage{.total = ReadField(meminfo, "MemTotal:") * 1024,
                    .free = ReadField(meminfo, "MemAvailable:") * 1024};
  const auto limit = [&](int64_t most, int64_t used) {
    if (most <= 0) return;
    usage.total = std::min(usage.total, most);
    usage.free = std::min(usage.free, std::max<int64_t>(most - used, 0));
  };
  for (const path& group : UnifiedGroups(root)) {
    limit(ReadNumber(group / "memory.max"),
          ReadField(group / "memory.stat", "anon"));
  }
  const path legacy = root / "sys/fs/cgroup/memory";
  limit(ReadNumber(legacy / "memory.limit_in_bytes"),
        ReadField(legacy / "memory.stat", "total_rss"));
  return usage;
}

}  // namespace quire::cpu
