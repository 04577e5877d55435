#include "kernels/cuda/device/weight_loader.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <thread>

#include "common/dtype.h"
#include "common/integer_math.h"
#include "common/status.h"
#include "kernels/cuda/device/errors.h"

namespace quire::cuda {
namespace {

constexpr int64_t kPieceBytes = 4 << 20;
constexpr int kBuffersPerLane = 2;
constexpr int kMaxLanes = 12;

// Cuts a copy into rectangles that each fit a buffer.
void Split(const WeightCopy& copy, std::vector<WeightCopy>& pieces) {
  const Matrix& whole = copy.destination;
  if (whole.rows == 0 || whole.cols == 0) return;
  const int64_t capacity = kPieceBytes / SizeOf(whole.dtype);
  const int64_t cols = std::min<int64_t>(whole.cols, capacity);
  const int64_t rows = capacity / cols;
  for (int64_t row = 0; row < whole.rows; row += rows) {
    for (int64_t col = 0; col < whole.cols; col += cols) {
      WeightCopy& piece = pieces.emplace_back(copy);
      piece.destination = whole.Rows(row, std::min(rows, whole.rows - row))
                              .Cols(col, std::min(cols, whole.cols - col));
      piece.source =
          static_cast<const std::byte*>(copy.source) +
          (row * copy.source_stride + col) * SizeOf(copy.source_dtype);
    }
  }
}

void Pack(const WeightCopy& piece, std::byte* buffer) {
  const Matrix& to = piece.destination;
  const bool contiguous = piece.source_stride == to.cols;
  const int64_t runs = contiguous ? 1 : to.rows;
  const int64_t length = contiguous ? int64_t{to.rows} * to.cols : to.cols;
  for (int64_t run = 0; run < runs; ++run) {
    ConvertFloats(static_cast<const std::byte*>(piece.source) +
                      run * piece.source_stride * SizeOf(piece.source_dtype),
                  piece.source_dtype, buffer + run * length * SizeOf(to.dtype),
                  to.dtype, length);
  }
}

cudaError_t Upload(const std::byte* buffer, const Matrix& to,
                   cudaStream_t stream) {
  const int64_t row_bytes = to.cols * SizeOf(to.dtype);
  if (to.rows == 1 || to.stride == to.cols) {
    return cudaMemcpyAsync(to.data, buffer, to.rows * row_bytes,
                           cudaMemcpyHostToDevice, stream);
  }
  return cudaMemcpy2DAsync(to.data, to.stride * SizeOf(to.dtype), buffer,
                           row_bytes, row_bytes, to.rows,
                           cudaMemcpyHostToDevice, stream);
}

}  // namespace

// One thread's buffers.
class WeightLoader::Lane {
 public:
  Lane() = default;
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane() {
    for (const Slot& slot : slots_) {
      if (slot.sent != nullptr) cudaEventDestroy(slot.sent);
      if (slot.buffer != nullptr) cudaFreeHost(slot.buffer);
    }
  }

  absl::Status Send(const WeightCopy& piece, cudaStream_t stream) {
    Slot& slot = slots_[turn_++ % kBuffersPerLane];
    QUIRE_RETURN_IF_ERROR(Acquire(slot));
    auto* buffer = static_cast<std::byte*>(slot.buffer);
    Pack(piece, buffer);
    QUIRE_RETURN_IF_ERROR(
        ToStatus(Upload(buffer, piece.destination, stream), "copying weights"));
    return ToStatus(cudaEventRecord(slot.sent, stream), "cudaEventRecord");
  }

 private:
  struct Slot {
    void* buffer = nullptr;
    cudaEvent_t sent = nullptr;
  };

  static absl::Status Acquire(Slot& slot) {
    if (slot.buffer == nullptr) {
      QUIRE_RETURN_IF_ERROR(ToStatus(cudaMallocHost(&slot.buffer, kPieceBytes),
                                     "pinning host memory for weights"));
    }
    if (slot.sent != nullptr) {
      return ToStatus(cudaEventSynchronize(slot.sent), "copying weights");
    }
    return ToStatus(
        cudaEventCreateWithFlags(&slot.sent, cudaEventDisableTiming),
        "cudaEventCreate");
  }

  Slot slots_[kBuffersPerLane];
  uint64_t turn_ = 0;
};

WeightLoader::WeightLoader(CudaDevice& device) : device_(device) {}
WeightLoader::~WeightLoader() = default;

absl::Status WeightLoader::Load(std::span<const WeightCopy> copies) {
  std::vector<WeightCopy> pieces;
  int64_t bytes = 0;
  for (const WeightCopy& copy : copies) {
    Split(copy, pieces);
    const Matrix& to = copy.destination;
    bytes += SizeOf(to.dtype) * to.rows * to.cols;
  }
  const int cores = std::thread::hardware_concurrency();
  const int num_lanes =
      std::clamp<int64_t>(CeilDiv(bytes, kBuffersPerLane * kPieceBytes), 1,
                          std::clamp(cores, 1, kMaxLanes));
  while (std::ssize(lanes_) < num_lanes) {
    lanes_.push_back(std::make_unique<Lane>());
  }

  std::atomic<size_t> next = 0;
  std::vector<absl::Status> results(num_lanes);
  const auto work = [&](int lane) {
    cudaStream_t stream = device_.stream();
    for (size_t i = next++; i < pieces.size(); i = next++) {
      results[lane].Update(lanes_[lane]->Send(pieces[i], stream));
      if (!results[lane].ok()) next = pieces.size();
    }
  };
  std::vector<std::jthread> threads;
  for (int lane = 1; lane < num_lanes; ++lane) threads.emplace_back(work, lane);
  work(0);
  threads.clear();
  for (const absl::Status& result : results) QUIRE_RETURN_IF_ERROR(result);
  return absl::OkStatus();
}

}  // namespace quire::cuda
