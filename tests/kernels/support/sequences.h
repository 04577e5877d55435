// Slot tables and batches on any device.

#ifndef QUIRE_TESTS_KERNELS_SUPPORT_SEQUENCES_H_
#define QUIRE_TESTS_KERNELS_SUPPORT_SEQUENCES_H_

#include <cstdint>
#include <vector>

#include "common/step.h"
#include "kernels/batch.h"
#include "kernels/device.h"
#include "kernels/slots.h"
#include "tests/kernels/support/device_data.h"

namespace quire {

struct TestSequence {
  std::vector<int32_t> tokens;  // Committed.
  std::vector<int32_t> drafts;
  std::vector<int32_t> blocks;  // Later entries of the table are 0.
  int32_t computed = 0;
  int32_t prompt_length = -1;  // By default, all of `tokens`.
  int32_t max_length = -1;     // By default, the table's max_model_len.
  SamplingParams sampling;
};

// Sequence i is in slot i.
struct TestSlots {
  TestSlots(Device& device, const std::vector<TestSequence>& contents,
            int max_model_len, int block_size = 16);

  DeviceArray<SequenceState> sequences;
  DeviceArray<SamplingState> sampling;
  DeviceArray<int32_t> tokens;
  DeviceArray<int32_t> blocks;
  DeviceArray<TokenBias> biases;
  DeviceArray<int32_t> stop_tokens;
  SlotTable table;
};

// Keeps the order of `plan`, so put short rows first. Slot kNone is padding.
struct TestBatch {
  TestBatch(Device& device, const std::vector<StepRow>& plan);

  // What StepOps::Prepare does, done on the host.
  void PrepareOnHost(const TestSlots& slots, int32_t mask_token = kNone) const;

  DeviceArray<BatchRow> rows;
  DeviceArray<SequenceSpan> spans;
  DeviceArray<int32_t> tokens;
  DeviceArray<int32_t> positions;
  DeviceArray<int32_t> cache_indices;
  DeviceArray<SampleRow> samples;
  DeviceArray<int32_t> sample_tokens;
  Batch batch;
};

}  // namespace quire

#endif  // QUIRE_TESTS_KERNELS_SUPPORT_SEQUENCES_H_
