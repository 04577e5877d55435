#include "tests/kernels/support/thread_group.h"

#include <barrier>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <thread>

#include "common/dtype.h"
#include "kernels/single_rank.h"
#include "tests/kernels/support/device_data.h"

namespace quire {
namespace {

using Bytes = std::vector<std::byte>;

struct Meeting {
  explicit Meeting(int size) : parts(size), barrier(size) {}

  std::vector<Bytes> parts;
  std::barrier<> barrier;
};

// Leaves the sum of the parts in the first.
template <typename T>
void SumParts(void* parts, int64_t count, int num_parts) {
  T* values = static_cast<T*>(parts);
  for (int part = 1; part < num_parts; ++part) {
    for (int64_t i = 0; i < count; ++i) values[i] += values[part * count + i];
  }
}

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(int rank, Device& device, Meeting& meeting)
      : rank_(rank), device_(device), meeting_(meeting) {}

  int rank() const override { return rank_; }
  int size() const override { return meeting_.parts.size(); }
  absl::Status status() override { return absl::OkStatus(); }
  void Abort() override {}

  void AllReduce(void* data, int64_t count, DType dtype) override {
    if (count == 0) return;
    Bytes& all = Exchange(data, count * SizeOf(dtype));
    if (dtype == DType::kInt32) {
      SumParts<uint32_t>(all.data(), count, size());
    } else if (dtype == DType::kInt64) {
      SumParts<uint64_t>(all.data(), count, size());
    } else {
      std::vector<float> wide(count * size());
      ConvertFloats(all.data(), dtype, wide.data(), DType::kFloat32,
                    wide.size());
      SumParts<float>(wide.data(), count, size());
      ConvertFloats(wide.data(), DType::kFloat32, all.data(), dtype, count);
    }
    OrDie(device_.Write(data, all.data(), count * SizeOf(dtype)));
  }

  void AllGather(const void* own, void* all, int64_t bytes) override {
    if (bytes == 0) return;
    const Bytes& parts = Exchange(own, bytes);
    OrDie(device_.Write(all, parts.data(), parts.size()));
  }

 private:
  // Every rank's bytes, in rank order.
  Bytes& Exchange(const void* own, int64_t bytes) {
    meeting_.parts[rank_].resize(bytes);
    OrDie(device_.Read(meeting_.parts[rank_].data(), own, bytes));
    meeting_.barrier.arrive_and_wait();
    all_.clear();
    all_.reserve(bytes * size());
    for (const Bytes& part : meeting_.parts) {
      if (std::ssize(part) != bytes) {
        OrDie(absl::InternalError("ranks differ in a collective's size"));
      }
      all_.insert(all_.end(), part.begin(), part.end());
    }
    meeting_.barrier.arrive_and_wait();
    return all_;
  }

  int rank_;
  Device& device_;
  Meeting& meeting_;
  Bytes all_;
};

}  // namespace

void RunRanks(const std::vector<Device*>& devices,
              const std::function<void(Communicator&)>& work) {
  const int size = devices.size();
  if (size == 1) {
    SingleRank alone;
    work(alone);
    return;
  }
  Meeting meeting(size);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      ThreadCommunicator communicator(rank, *devices[rank], meeting);
      work(communicator);
    });
  }
}

}  // namespace quire
