// The input is a whole file, and then a header followed by 64 bytes of data.

#include <cstdint>
#include <cstring>
#include <string>

#include "common/checkpoint.h"
#include "tests/fuzz/fuzz_target.h"

namespace quire {
namespace {

void RequireTensorsInside(std::string_view file) {
  const auto tensors = ParseSafetensors(file);
  if (!tensors.ok()) return;
  for (const auto& [name, tensor] : *tensors) {
    if (!tensor.dtype) continue;
    uint64_t bytes = SizeOf(*tensor.dtype);
    for (const int64_t extent : tensor.shape) bytes *= extent;
    const size_t offset =
        reinterpret_cast<const char*>(tensor.data) - file.data();
    Require(offset <= file.size() && bytes <= file.size() - offset);
  }
}

}  // namespace

void Fuzz(std::string_view input) {
  RequireTensorsInside(input);
  const uint64_t header_size = input.size();
  std::string file(sizeof header_size, '\0');
  std::memcpy(file.data(), &header_size, sizeof header_size);
  RequireTensorsInside(file.append(input).append(64, '\0'));
}

}  // namespace quire
