#include "tests/kernels/sampling/sampler_group.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <memory>

#include "common/integer_math.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/kernels/support/device_data.h"
#include "tests/kernels/support/thread_group.h"

#ifdef QUIRE_HAS_CUDA
#include "kernels/cuda/sampling/cuda_sampler.h"
#endif

namespace quire {
namespace {

struct Rank {
  std::shared_ptr<void> owner;  // Of the device.
  Device* device = nullptr;
  std::unique_ptr<Sampler> sampler;
  DeviceMatrix logits;
};

Rank CreateRank([[maybe_unused]] bool on_gpu, const SamplerSpec& spec) {
#ifdef QUIRE_HAS_CUDA
  if (on_gpu) {
    const std::shared_ptr gpu = OrDie(cuda::CudaDevice::Create(0));
    return {gpu, gpu.get(), OrDie(cuda::CreateSampler(*gpu, spec))};
  }
#endif
  const std::shared_ptr cpu = CreateCpuBackend(1);
  return {cpu, &cpu->device(), OrDie(cpu->CreateSampler(spec))};
}

// The padding holds NaN.
DeviceMatrix UploadShard(Device& device, const std::vector<SamplingCase>& cases,
                         const VocabShard& shard) {
  std::vector<float> values;
  for (const SamplingCase& row : cases) {
    const float* first = row.logits.data() + shard.first;
    values.insert(values.end(), first, first + shard.count);
  }
  DeviceMatrix logits = UploadMatrix(device, DType::kFloat32, cases.size(),
                                     shard.count, values, shard.width);
  logits.cols = shard.width;
  return logits;
}

void RunGroup(const SamplerGroup& group, const std::vector<SamplingCase>& cases,
              const std::function<void(const Rank&, Communicator&)>& work) {
  const int vocab = cases.front().logits.size();
  const int share = CeilDiv(vocab, std::min(group.num_ranks, 2));
  std::vector<Rank> ranks;
  std::vector<Device*> devices;
  for (int i = 0; i < group.num_ranks; ++i) {
    const int first = std::min(i * share, vocab);
    const VocabShard shard{first, std::min(share, vocab - first),
                           RoundUp(share + 1, 8)};
    Rank& rank = ranks.emplace_back(
        CreateRank(group.on_gpu,
                   {shard, static_cast<int>(cases.size()), group.num_ranks}));
    rank.logits = UploadShard(*rank.device, cases, shard);
    devices.push_back(rank.device);
  }
  RunRanks(devices, [&](Communicator& communicator) {
    const Rank& rank = ranks[communicator.rank()];
    const std::vector<float> before = ReadMatrix(*rank.device, rank.logits);
    work(rank, communicator);
    const std::vector<float> after = ReadMatrix(*rank.device, rank.logits);
    // By bits, since there are NaNs.
    EXPECT_EQ(std::memcmp(static_cast<const void*>(before.data()),
                          static_cast<const void*>(after.data()),
                          before.size() * sizeof(float)),
              0);
  });
}

}  // namespace

bool SamplerGroup::available() const {
#ifdef QUIRE_HAS_CUDA
  if (cuda::CountDevices() > 0) return true;
#endif
  return !on_gpu;
}

std::vector<int32_t> SamplerGroup::Sample(
    const std::vector<SamplingCase>& cases, SamplingStages stages) const {
  // Slots in the reverse order, so that no row's index passes for its slot.
  std::vector<TestSequence> sequences(cases.size());
  std::vector<SampleRow> rows;
  int longest = 0;
  for (const SamplingCase& row : cases) {
    const int slot = cases.size() - 1 - rows.size();
    const int position =
        row.sequence.tokens.size() + row.sequence.drafts.size();
    sequences[slot] = row.sequence;
    rows.push_back(row.dead ? SampleRow{} : SampleRow{slot, position});
    longest = std::max(longest, position);
  }
  std::vector<std::vector<int32_t>> results(num_ranks);
  RunGroup(*this, cases, [&](const Rank& rank, Communicator& communicator) {
    Device& device = *rank.device;
    const TestSlots slots(device, sequences, longest + 2);
    const DeviceArray<SampleRow> device_rows(device, rows);
    const std::vector<int32_t> poison(cases.size(), -7);
    const DeviceArray<int32_t> tokens(device, poison);
    const auto sample = [&] {
      rank.sampler->Sample(
          slots.table, {rank.logits, device_rows.data(), stages, tokens.data()},
          communicator);
    };
    sample();
    results[communicator.rank()] = tokens.Read();
    if (!device.supports_graphs() && num_ranks > 1) return;
    tokens.Write(poison);
    std::unique_ptr<Graph> graph;
    if (device.supports_graphs() && num_ranks == 1) {
      graph = OrDie(device.Capture(sample));
      graph->Launch();
    } else {
      sample();
    }
    EXPECT_EQ(tokens.Read(), results[communicator.rank()]);
  });
  for (const auto& result : results) EXPECT_EQ(result, results.front());
  return results.front();
}

std::vector<LogprobRecord> SamplerGroup::Logprobs(
    const std::vector<SamplingCase>& cases, const std::vector<int32_t>& tokens,
    int num_top) const {
  std::vector<LogprobRecord> result;
  RunGroup(*this, cases, [&](const Rank& rank, Communicator& communicator) {
    const DeviceArray<int32_t> scored(*rank.device, tokens);
    const DeviceArray<LogprobRecord> out(*rank.device, cases.size());
    rank.sampler->Logprobs({rank.logits, scored.data(), num_top, out.data()},
                           communicator);
    OrDie(rank.device->Synchronize());
    if (communicator.rank() == 0) result = out.Read();
  });
  return result;
}

}  // namespace quire
