// Which adapter is in which device slot, for one kind of adapter on one group.

#ifndef QUIRE_COORDINATOR_SCHEDULER_ADAPTER_SLOTS_H_
#define QUIRE_COORDINATOR_SCHEDULER_ADAPTER_SLOTS_H_

#include <cstdint>
#include <deque>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/step.h"
#include "coordinator/adapters/served_adapter.h"

namespace quire {

// A plan's loads stop here, unless one sequence alone needs more.
inline constexpr int64_t kAdapterBytesPerPlan = int64_t{256} << 20;

// Whether a plan that has `loads` can take that much more.
bool HasRoomToLoad(const std::vector<AdapterLoad>& loads, int64_t num_bytes);

// A null adapter needs no slot, and its slot number is -1.
class AdapterSlots {
 public:
  explicit AdapterSlots(int32_t num_slots);

  // Whether the adapter can have a slot now. `ahead` belongs to a sequence that
  // is being overtaken: the slot that it has, or is next to get, is kept for
  // it.
  bool CanAcquire(const AdapterPtr& adapter, const AdapterPtr& ahead) const {
    return !adapter || Choose(*adapter, ahead) >= 0;
  }
  int64_t BytesToLoad(const AdapterPtr& adapter) const;

  // Needs CanAcquire. The slot is not evicted until every user releases it.
  int32_t Acquire(const AdapterPtr& adapter, const AdapterPtr& ahead,
                  std::vector<AdapterLoad>& loads);
  void Release(int32_t slot);

  void Place(const AdapterPtr& adapter, Placement placement);
  // Loads what was pinned or activated. Those slots count as used until
  // EndPlan, because a plan may write a slot only once.
  void PlanPlacements(std::vector<AdapterLoad>& loads);
  void EndPlan();

  void CollectDigests(std::set<std::string>& digests) const;

 private:
  struct Slot {
    std::string digest;  // Empty while vacant.
    int32_t users = 0;
    uint64_t last_use = 0;
    bool leaving = false;  // Deactivated while in use.
  };

  int32_t Find(const std::string& digest) const;
  int32_t Choose(const ServedAdapter& adapter, const AdapterPtr& ahead) const;
  bool TryToLoad(const AdapterPtr& adapter, std::vector<AdapterLoad>& loads);
  // Any change to a slot or to its pin goes between these two.
  void Unlist(int32_t slot);
  void Relist(int32_t slot);

  std::vector<Slot> slots_;
  absl::flat_hash_map<std::string, int32_t> by_digest_;
  // The slots that are not pinned, as (users, last use, slot): first to go
  // first.
  std::set<std::tuple<int32_t, uint64_t, int32_t>> eviction_order_;
  absl::flat_hash_map<std::string, int32_t> pins_;  // Counts, by digest.
  std::deque<AdapterPtr> unplaced_pins_;
  std::deque<AdapterPtr> activations_;
  std::vector<int32_t> held_for_plan_;
  uint64_t clock_ = 0;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_SCHEDULER_ADAPTER_SLOTS_H_
