// Each rank is a child process, and all share GPU 0. The parent never starts
// CUDA, which does not survive a fork.

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <new>
#include <thread>

#include "kernels/cuda/device/cuda_device.h"
#include "tests/kernels/support/device_data.h"
#include "worker/comm/nccl/nccl_communicator.h"
#include "worker/comm/nccl/nccl_library.h"

namespace quire {
namespace {

constexpr unsigned kDeadlineSeconds = 120;

// Lies in memory that the processes share, and holds one value.
struct Board {
  char value[256];
  std::atomic<int> size = 0;
  std::atomic<bool> ended = false;
  std::atomic<int> arrivals = 0;

  void MeetPeer() {
    ++arrivals;
    while (arrivals < 2) std::this_thread::yield();
  }
};

class BoardRendezvous final : public Rendezvous {
 public:
  explicit BoardRendezvous(Board& board) : board_(board) {}

  void Announce(const std::string& /*key*/, const std::string& value) override {
    board_.size = value.copy(board_.value, sizeof(board_.value));
  }
  absl::StatusOr<std::string> Await(const std::string& /*key*/) override {
    while (board_.size == 0) std::this_thread::yield();
    return std::string(board_.value, board_.size);
  }
  absl::Status status() override {
    return board_.ended ? absl::CancelledError("ended") : absl::OkStatus();
  }

 private:
  Board& board_;
};

pid_t Fork(const std::function<bool()>& succeeds) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child != 0) return child;
  alarm(kDeadlineSeconds);
  const bool succeeded = succeeds();
  std::fflush(nullptr);
  _exit(succeeded ? 0 : 1);
}

bool Succeeded(pid_t child) {
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

class NcclTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!Succeeded(Fork([] { return cuda::CountDevices() > 0; }))) {
      GTEST_SKIP() << "There is no GPU.";
    }
    board_ = new (mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_ANONYMOUS, -1, 0)) Board;
  }
  void TearDown() override {
    if (board_ != nullptr) munmap(board_, sizeof(Board));
  }

  void RunRanks(int count, const std::function<void(int, Device&)>& work) {
    std::vector<pid_t> children(count);
    for (int rank = 0; rank < count; ++rank) {
      children[rank] = Fork([&] {
        setenv("NCCL_HOSTID", std::to_string(rank).c_str(), 1);
        setenv("NCCL_SOCKET_IFNAME", "lo", 1);
        setenv("NCCL_IB_DISABLE", "1", 1);
        setenv("NCCL_RAS_ENABLE", "0", 1);
        work(rank, *OrDie(cuda::CudaDevice::Create(0)));
        return !HasFailure();
      });
    }
    for (const pid_t child : children) EXPECT_TRUE(Succeeded(child));
  }

  absl::StatusOr<std::unique_ptr<Communicator>> Join(int rank, Device& device) {
    BoardRendezvous rendezvous(*board_);
    return CreateNcclCommunicator(rank, 2, device, rendezvous);
  }

  Board* board_ = nullptr;
};

TEST(NcclLibraryTest, AMissingLibraryIsNamed) {
  setenv("QUIRE_NCCL_LIBRARY", "/nowhere/libnccl.so.2", 1);
  const absl::Status status = LoadNccl().status();
  unsetenv("QUIRE_NCCL_LIBRARY");
  EXPECT_TRUE(status.message().find("/nowhere/libnccl.so.2") !=
              absl::string_view::npos)
      << status;
}

TEST_F(NcclTest, CollectivesWorkInAGraphAndOutside) {
  RunRanks(2, [&](int rank, Device& device) {
    const auto communicator = OrDie(Join(rank, device));
    constexpr int64_t kLarge = int64_t{1} << 50;
    const DeviceArray<int64_t> own(device, std::vector{kLarge + rank});
    const DeviceArray<int64_t> all(device, 2);
    constexpr int kCols = 1 << 20;
    const DeviceMatrix wide = UploadMatrix(device, DType::kBFloat16, 1, kCols,
                                           std::vector<float>(kCols, rank + 1));
    const auto work = [&] {
      communicator->AllGather(own.data(), all.data(), sizeof(int64_t));
      communicator->AllReduce(all.data(), 2, DType::kInt64);
      communicator->AllReduce(wide.data, kCols, wide.dtype);
    };
    const auto graph = OrDie(device.Capture(work));
    graph->Launch();
    work();
    graph->Launch();
    EXPECT_EQ(all.Read(), (std::vector{2 * kLarge, 2 * kLarge + 2}));
    EXPECT_EQ(ReadMatrix(device, wide), std::vector<float>(kCols, 12));
    EXPECT_EQ(communicator->status(), absl::OkStatus());
    board_->MeetPeer();
  });
}

TEST_F(NcclTest, AbortFreesARankWhosePeerNeverComes) {
  RunRanks(2, [&](int rank, Device& device) {
    auto communicator = OrDie(Join(rank, device));
    const DeviceArray<int32_t> data(device, 4);
    if (rank == 0) {
      const auto reduce = [&] {
        communicator->AllReduce(data.data(), 4, DType::kInt32);
      };
      auto graph = OrDie(device.Capture(reduce));
      graph->Launch();
      communicator->Abort();
      EXPECT_FALSE(communicator->status().ok());
      reduce();
      graph.reset();
      communicator.reset();
      EXPECT_EQ(device.Synchronize(), absl::OkStatus());
    }
    board_->MeetPeer();
  });
}

TEST_F(NcclTest, JoiningEndsWithTheEpoch) {
  RunRanks(1, [&](int rank, Device& device) {
    board_->ended = true;
    EXPECT_EQ(Join(rank, device).status().code(), absl::StatusCode::kCancelled);
  });
}

}  // namespace
}  // namespace quire
