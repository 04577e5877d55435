// A checked adapter, as requests and schedulers share it.

#ifndef QUIRE_COORDINATOR_ADAPTERS_SERVED_ADAPTER_H_
#define QUIRE_COORDINATOR_ADAPTERS_SERVED_ADAPTER_H_

#include <cstdint>
#include <memory>
#include <string>

#include "common/adapter/adapter.h"
#include "common/step.h"

namespace quire {

// The most that an adapter's files may hold. One plan must be able to carry a
// LoRA and a prompt adapter whole.
inline constexpr int64_t kMaxAdapterConfigBytes = int64_t{1} << 20;
inline constexpr int64_t kMaxAdapterWeightBytes = int64_t{512} << 20;
inline constexpr int64_t kMaxPromptAdapterBytes = int64_t{256} << 20;

struct ServedAdapter {
  std::string name;
  // SHA-256 of the files, in hex. Equal digests share a slot and cached blocks.
  std::string digest;
  AdapterKind kind = AdapterKind::kEmbeddings;
  int32_t num_virtual_tokens = 0;  // 0 for a LoRA.
  std::shared_ptr<const AdapterFiles> files;

  bool is_lora() const { return kind == AdapterKind::kLora; }
  int64_t num_bytes() const {
    return static_cast<int64_t>(files->config.size() + files->weights.size());
  }
};

// It stays whole after its name is replaced or removed.
using AdapterPtr = std::shared_ptr<const ServedAdapter>;

inline int32_t NumVirtualTokens(const AdapterPtr& adapter) {
  return adapter ? adapter->num_virtual_tokens : 0;
}

// An order about an adapter's device slot, for every replica.
enum class Placement : uint8_t {
  kActivate,    // Take a slot now, if one is idle.
  kDeactivate,  // Give the slot up, once nothing uses or pins it.
  kPin,         // Take a slot and keep it. Pins of equal contents add up.
  kUnpin,
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_ADAPTERS_SERVED_ADAPTER_H_
