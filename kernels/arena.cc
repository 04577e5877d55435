#include "kernels/arena.h"

#include <utility>

namespace quire {

void* Arena::NewBytes(int64_t bytes) {
  if (!status_.ok() || bytes == 0) return nullptr;
  absl::StatusOr<Buffer> buffer = device_->Allocate(bytes);
  if (!buffer.ok()) {
    status_ = buffer.status();
    return nullptr;
  }
  return buffers_.emplace_back(*std::move(buffer)).get();
}

}  // namespace quire
