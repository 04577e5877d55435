#include "worker/comm/gloo/gloo_communicator.h"

#include <gtest/gtest.h>

#include <cmath>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace quire {
namespace {

constexpr char kLoopback[] = "127.0.0.1";

class LocalRendezvous final : public Rendezvous {
 public:
  void Announce(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    values_[key] = value;
    changed_.notify_all();
  }
  absl::StatusOr<std::string> Await(const std::string& key) override {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return values_.contains(key) || !status_.ok(); });
    if (!status_.ok()) return status_;
    return values_[key];
  }
  absl::Status status() override {
    const std::scoped_lock lock(mutex_);
    return status_;
  }
  void EndEpoch() {
    const std::scoped_lock lock(mutex_);
    status_ = absl::CancelledError("the epoch has ended");
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string> values_;
  absl::Status status_;
};

void InParallel(int count, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads(count);
  for (int i = 0; i < count; ++i) threads[i] = std::jthread(work, i);
}

std::vector<std::unique_ptr<Communicator>> Connect(int size) {
  LocalRendezvous rendezvous;
  std::vector<std::unique_ptr<Communicator>> group(size);
  InParallel(size, [&](int rank) {
    group[rank] =
        CreateGlooCommunicator(rank, size, kLoopback, rendezvous).value();
  });
  return group;
}

// Magnitudes differ so much that the order of a sum shows in its bits.
float Term(int rank, int index) {
  return std::sin(static_cast<float>(index * 7 + rank)) *
         std::pow(30.0F, (index + rank) % 3);
}

TEST(GlooTest, SumsFloatsInRankOrderAtAnyCount) {
  for (const int size : {1, 2, 3, 4}) {
    const auto group = Connect(size);
    for (const int count : {0, 1, 1000, 50'003}) {
      InParallel(size, [&](int rank) {
        std::vector<float> data(count);
        std::vector<float> expected(count);
        for (int i = 0; i < count; ++i) {
          data[i] = Term(rank, i);
          for (int peer = 0; peer < size; ++peer) expected[i] += Term(peer, i);
        }
        group[rank]->AllReduce(data.data(), count, DType::kFloat32);
        EXPECT_EQ(group[rank]->status(), absl::OkStatus());
        EXPECT_EQ(data, expected)
            << count << " elements, rank " << rank << " of " << size;
      });
    }
  }
}

TEST(GlooTest, SumsIntegersAndGathersInRankOrder) {
  const auto group = Connect(3);
  InParallel(3, [&](int rank) {
    for (int round = 0; round < 20; ++round) {
      int64_t wide = (int64_t{1} << 40) * rank + round;
      int32_t narrow = -rank;
      std::vector<int> all(3);
      const int own = 10 * round + rank;
      group[rank]->AllReduce(&wide, 1, DType::kInt64);
      group[rank]->AllReduce(&narrow, 1, DType::kInt32);
      group[rank]->AllGather(&own, all.data(), sizeof(own));
      EXPECT_EQ(wide, (int64_t{3} << 40) + 3 * round);
      EXPECT_EQ(narrow, -3);
      EXPECT_EQ(all, (std::vector{10 * round, 10 * round + 1, 10 * round + 2}));
    }
  });
}

TEST(GlooTest, APeerThatLeavesFailsEveryOtherRank) {
  for (int rounds = 0; rounds < 12; ++rounds) {
    auto group = Connect(3);
    const int leaver = rounds % 3;
    InParallel(3, [&](int rank) {
      std::vector<float> data(rounds % 2 == 0 ? 10 : 300'000);
      for (int i = 0; i < rounds / 4 + (rank == leaver ? 0 : 2); ++i) {
        group[rank]->AllReduce(data.data(), data.size(), DType::kFloat32);
      }
      if (rank == leaver) {
        group[rank].reset();
      } else {
        EXPECT_TRUE(absl::IsUnavailable(group[rank]->status()))
            << group[rank]->status();
      }
    });
  }
}

TEST(GlooTest, AbortEndsAWaitForASilentPeer) {
  for (int delay = 0; delay < 5; ++delay) {
    const auto group = Connect(2);
    float value = 1;
    std::jthread waiter(
        [&] { group[0]->AllReduce(&value, 1, DType::kFloat32); });
    // Varies whether the abort comes before the wait or during it.
    std::this_thread::sleep_for(std::chrono::milliseconds(delay));
    group[0]->Abort();
    waiter.join();
    EXPECT_TRUE(absl::IsAborted(group[0]->status()));
    group[1]->AllReduce(&value, 1, DType::kFloat32);
    EXPECT_TRUE(absl::IsUnavailable(group[1]->status()));
  }
}

TEST(GlooTest, TheEndOfTheEpochEndsAWaitToConnect) {
  LocalRendezvous rendezvous;
  const std::jthread ender([&] { rendezvous.EndEpoch(); });
  EXPECT_TRUE(absl::IsCancelled(
      CreateGlooCommunicator(0, 2, kLoopback, rendezvous).status()));
}

}  // namespace
}  // namespace quire
