// The safetensors files of a model folder, mapped into memory.

#ifndef QUIRE_COMMON_CHECKPOINT_H_
#define QUIRE_COMMON_CHECKPOINT_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/dtype.h"

namespace quire {

struct StoredTensor {
  std::string dtype_name;      // As in the file, such as "BF16".
  std::optional<DType> dtype;  // Empty for a type that Quire does not read.
  std::vector<int64_t> shape;
  const std::byte* data = nullptr;  // Row-major; may be unaligned.
};

using TensorMap = std::map<std::string, StoredTensor, std::less<>>;

// Checks the header of a whole safetensors file against its size. The result
// points into `file`.
absl::StatusOr<TensorMap> ParseSafetensors(std::string_view file);

inline constexpr std::string_view kWeightsFile = "model.safetensors";
inline constexpr std::string_view kWeightIndexFile =
    "model.safetensors.index.json";

// The tensors that an index file assigns to each shard.
using ShardMap = std::map<std::string, std::vector<std::string>>;
absl::StatusOr<ShardMap> ReadWeightIndex(const std::string& path);

// Only the pages that a caller touches are read from disk.
class Checkpoint {
 public:
  // Opens the shards that model.safetensors.index.json names or, with no
  // index, model.safetensors.
  static absl::StatusOr<Checkpoint> Open(const std::string& folder);

  // Valid while this object or a copy of it lives.
  const TensorMap& tensors() const { return tensors_; }

 private:
  std::vector<std::shared_ptr<const void>> mappings_;
  TensorMap tensors_;
};

}  // namespace quire

#endif  // QUIRE_COMMON_CHECKPOINT_H_
