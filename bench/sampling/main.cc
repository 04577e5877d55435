// Times the sampler, and the device calls around a step and a start, on GPU 0.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <functional>
#include <random>
#include <vector>

#include "kernels/cuda/sampling/cuda_sampler.h"
#include "kernels/cuda/sampling/cuda_step_ops.h"
#include "kernels/single_rank.h"
#include "tests/kernels/support/sequences.h"

namespace quire {
namespace {

constexpr int kVocab = 151936;
constexpr int kMaxRows = 256;
constexpr int kHistory = 1024;
constexpr int kRowCounts[] = {1, 16, 64, kMaxRows};
// Calls in a graph. Each gets other logits, so that L2 holds no large batch.
constexpr int kCalls = 8;

// The median time of one call of `work`, within a graph.
double Microseconds(Device& device, const std::function<void(int)>& work) {
  const auto graph = OrDie(device.Capture([&] {
    for (int call = 0; call < kCalls; ++call) work(call);
  }));
  const auto start = device.CreateEvent();
  const auto end = device.CreateEvent();
  std::vector<double> times(11);
  for (double& time : times) {
    graph->Launch();
    start->Record();
    graph->Launch();
    end->Record();
    OrDie(device.Synchronize());
    time = end->SecondsSince(*start) * 1e6 / kCalls;
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

// Prints the time of work(rows, call) at each number of rows.
void PrintTimes(Device& device, const char* name,
                const std::function<void(int, int)>& work) {
  std::printf("%-28s", name);
  for (const int rows : kRowCounts) {
    std::printf("%9.1f",
                Microseconds(device, [&](int call) { work(rows, call); }));
  }
  std::printf("\n");
}

void PrintHeading(const char* title) {
  std::printf("\n%-28s", title);
  for (const int rows : kRowCounts) std::printf("%9d", rows);
  std::printf("\n");
}

// Flat is what random weights give. Peaked is a Zipf law, like a real model's.
DeviceMatrix MakeLogits(Device& device, bool peaked) {
  constexpr int kRows = kCalls * kMaxRows;
  constexpr int kShift = 61;
  std::vector<float> values = RandomValues(kVocab + kRows * kShift, 1);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = peaked ? 20 - 1.7F * std::log(1.0F + i % kVocab)
                       : values[i] + 1e-8F * i;
  }
  std::shuffle(values.begin(), values.end(), std::mt19937(1));
  const Buffer buffer = OrDie(device.Allocate(int64_t{4} * kRows * kVocab));
  const DeviceMatrix logits{
      {buffer.get(), DType::kFloat32, kRows, kVocab, kVocab}, buffer};
  const WeightCopy copy{logits, values.data(), DType::kFloat32, kShift};
  OrDie(device.Load({&copy, 1}));
  return logits;
}

TestSlots MakeSlots(Device& device, const SamplingParams& params) {
  std::vector<TestSequence> sequences(kMaxRows);
  std::mt19937 random(2);
  for (TestSequence& sequence : sequences) {
    sequence = {
        .computed = kHistory - 1, .prompt_length = 1, .sampling = params};
    sequence.sampling.seed = random();
    sequence.tokens.resize(kHistory);
    for (int32_t& token : sequence.tokens) token = random() % kVocab;
  }
  return {device, sequences, 2 * kHistory};
}

void TimeSampler(cuda::CudaDevice& device, bool peaked) {
  struct Setting {
    const char* name;
    SamplingStages stages;
  };
  const Setting settings[] = {
      {"greedy", {}},
      {"temperature", {.noise = true}},
      {"+ min-p", {.noise = true, .min_p = true}},
      {"+ top-k", {.noise = true, .top_k = true}},
      {"+ top-p", {.noise = true, .top_p = true}},
      {"+ top-k, top-p", {.noise = true, .top_k = true, .top_p = true}},
      {"+ top-k, top-p, penalty",
       {.adjust = true, .noise = true, .top_k = true, .top_p = true}}};
  const TestSlots slots = MakeSlots(device, {.temperature = 0.6F,
                                             .top_k = 20,
                                             .top_p = 0.95F,
                                             .min_p = 0.05F,
                                             .repetition_penalty = 1.05F});
  std::vector<SampleRow> samples(kMaxRows);
  for (int slot = 0; slot < kMaxRows; ++slot) samples[slot] = {slot, kHistory};
  const DeviceArray<SampleRow> sample_rows(device, samples);
  const DeviceArray<int32_t> tokens(device, kMaxRows);
  const DeviceArray<LogprobRecord> records(device, kMaxRows);
  const DeviceMatrix logits = MakeLogits(device, peaked);
  const auto sampler =
      OrDie(cuda::CreateSampler(device, {{0, kVocab, kVocab}, kMaxRows}));
  SingleRank alone;

  PrintHeading(peaked ? "Peaked logits, us at rows"
                      : "Flat logits, us at rows");
  for (const Setting& setting : settings) {
    PrintTimes(device, setting.name, [&](int rows, int call) {
      sampler->Sample(slots.table,
                      {logits.Rows(call * rows, rows), sample_rows.data(),
                       setting.stages, tokens.data()},
                      alone);
    });
  }
  PrintTimes(device, "logprobs, top 5", [&](int rows, int call) {
    sampler->Logprobs(
        {logits.Rows(call * rows, rows), tokens.data(), 5, records.data()},
        alone);
  });
}

void TimeStep(cuda::CudaDevice& device) {
  const TestSlots slots = MakeSlots(device, {});
  std::vector<StepRow> plan(kMaxRows);
  for (int slot = 0; slot < kMaxRows; ++slot) plan[slot] = {slot, 1, 1};
  const TestBatch step(device, plan);
  const DeviceArray<RowOutcome> outcomes(device, kMaxRows);
  const auto ops = cuda::CreateStepOps(device);
  PrintHeading("A step's ends, us at rows");
  PrintTimes(device, "Prepare and Commit", [&](int rows, int /*call*/) {
    Batch batch = step.batch;
    batch.shape = {rows, rows, rows, rows, 1, 0};
    ops->Prepare(slots.table, batch, kNone);
    ops->Commit(slots.table, batch, batch.tokens, outcomes.data());
  });

  const Buffer words = OrDie(device.AllocateStaging(4 * kMaxRows));
  const Buffer list =
      OrDie(device.AllocateStaging(kMaxRows * sizeof(CopyRange)));
  auto* ranges = static_cast<CopyRange*>(list.get());
  for (int i = 0; i < kMaxRows; ++i) {
    ranges[i] = {step.tokens.data() + i, static_cast<int32_t*>(words.get()) + i,
                 4};
  }
  PrintTimes(device, "Copy in, a range for each", [&](int rows, int /*call*/) {
    device.Copy(std::span(ranges, rows));
  });
}

double WallSeconds(Device& device, const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  OrDie(device.Synchronize());
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start)
      .count();
}

void TimeStart(Device& device) {
  constexpr int kTensors = 500;
  constexpr int kSide = 4096;
  constexpr int64_t kBytes = int64_t{2} * kSide * kSide;
  // Far more than the host's caches hold.
  constexpr int kSources = 32;
  const std::vector<char> host(kSources * kBytes, 1);
  std::vector<Buffer> buffers;
  std::vector<WeightCopy> copies;
  std::printf("\n%d tensors, %.1f GB\n", kTensors, kTensors * kBytes * 1e-9);
  std::printf("Allocate    %.3f s\n", WallSeconds(device, [&] {
                for (int i = 0; i < kTensors; ++i) {
                  buffers.push_back(OrDie(device.Allocate(kBytes)));
                  copies.push_back({{buffers.back().get(), DType::kBFloat16,
                                     kSide, kSide, kSide},
                                    &host[i % kSources * kBytes],
                                    DType::kBFloat16,
                                    kSide});
                }
              }));
  std::printf("FillRandom  %.3f s\n", WallSeconds(device, [&] {
                for (const WeightCopy& copy : copies) {
                  device.FillRandom(copy.destination, 1, 1);
                }
              }));
  std::printf("Load        %.3f s\n",
              WallSeconds(device, [&] { OrDie(device.Load(copies)); }));
}

}  // namespace
}  // namespace quire

int main() {
  const auto device = quire::cuda::CudaDevice::Create(0);
  if (!device.ok()) {
    std::fprintf(stderr, "%s\n", device.status().ToString().c_str());
    return 1;
  }
  std::printf("%s, %d tokens\n", (*device)->name().c_str(), quire::kVocab);
  quire::TimeSampler(**device, /*peaked=*/false);
  quire::TimeSampler(**device, /*peaked=*/true);
  quire::TimeStep(**device);
  quire::TimeStart(**device);
}
