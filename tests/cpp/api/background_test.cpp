#include <atomic>
#include <latch>
#include <thread>

#include <c10/core/StreamGuard.h>

#include "helpers.h"
#include "sim/model/testing.h"

namespace {

using Tensors = std::vector<at::Tensor>;

// Yields the same buffers again and again, and fails at the batch `broken`.
struct Refilled {
  struct iterator {
    const Tensors& operator*() const {
      if (seed == source->broken) throw std::out_of_range("bad sample");
      const Tensors values = mixed_batch(seed);
      for (size_t index = 0; index < values.size(); ++index) source->buffers[index].copy_(values[index]);
      return source->buffers;
    }
    void operator++() { ++seed; }
    bool operator==(const iterator& other) const = default;

    Refilled* source;
    int64_t seed;
  };

  iterator begin() { return {this, 0}; }
  iterator end() { return {this, count}; }

  int64_t count;
  int64_t broken = -1;
  Tensors buffers = mixed_batch(0);
};

TEST(Prefetch, KeepsOrderOverEpochsFromRefilledBuffers) {
  for (const c10::Device device : {sim_device(), c10::Device(c10::kCPU)}) {
    for (const bool thread : {true, false}) {
      auto batches = ferry::prefetch(Refilled{5}, device, {.thread = thread});
      for (const Tensors& first : batches) {
        EXPECT_EQ(first[0].device(), device);
        break;
      }
      std::vector<Tensors> kept;
      for (const Tensors& batch : batches) kept.push_back(batch);
      ASSERT_EQ(kept.size(), 5U);
      for (int64_t seed = 0; seed < 5; ++seed) EXPECT_TRUE(holds(kept[seed], seed));
      EXPECT_GT(batches.stats().source_wait.count() + batches.stats().copy_wait.count(), 0);
    }
  }
}

TEST(Prefetch, ByDefaultTheSourceAdvancesOnlyWithTheLoop) {
  Refilled source{4};
  int64_t seed = 0;
  for (const Tensors& batch : ferry::prefetch(source, sim_device())) {
    EXPECT_TRUE(holds(batch, seed));
    EXPECT_TRUE(holds(source.buffers, seed++));
  }
  EXPECT_EQ(seed, 4);
}

TEST(Prefetch, ThrowsTheSourcesErrorInItsPlace) {
  auto batches = ferry::prefetch(Refilled{5, 2}, sim_device(), {.thread = true});
  auto position = batches.begin();
  EXPECT_TRUE(holds(*++position, 1));
  EXPECT_THROW(++position, std::out_of_range);
  EXPECT_TRUE(position == batches.end());
}

TEST(Prefetch, StatisticsCoverEveryEpoch) {
  auto batches = ferry::prefetch(Refilled{3}, sim_device());
  for (const Tensors& batch : batches) EXPECT_FALSE(batch.empty());
  const auto after_one = batches.stats().copy_wait;
  batches.close();
  const auto position = batches.begin();
  EXPECT_GT(batches.stats().copy_wait, after_one);
}

TEST(Sink, CountsTheWritesThatFailedAfterTheFirst) {
  std::latch all_put(1);
  ferry::Sink<at::Tensor> sink([&all_put](const at::Tensor&) {
    all_put.wait();
    TORCH_CHECK(false, "disk full");
  });
  for (const at::Tensor& tensor : {mixed_batch(0)[0], mixed_batch(1)[0], mixed_batch(2)[0]}) sink.put(tensor);
  all_put.count_down();
  try {
    sink.close();
    ADD_FAILURE() << "no error";
  } catch (const c10::Error& error) {
    EXPECT_NE(std::string(error.what()).find("2 later writes failed too"), std::string::npos);
  }
}

TEST(Sink, WritesInOrderAndReportsAFailure) {
  std::vector<int64_t> written;
  ferry::Sink<std::pair<Tensors, int64_t>> sink([&written](const std::pair<Tensors, int64_t>& batch) {
    if (batch.second == 2) throw std::out_of_range("disk full");
    if (batch.first[0].is_cpu() && holds(batch.first, batch.second)) written.push_back(batch.second);
  });
  for (int64_t seed = 0; seed < 3; ++seed) sink.put({ferry::to(mixed_batch(seed), sim_device()), seed});
  EXPECT_THROW(sink.flush(), std::out_of_range);
  sink.put({mixed_batch(3), 3});
  sink.close();
  EXPECT_EQ(written, (std::vector<int64_t>{0, 1, 3}));
  EXPECT_THROW(sink.put({}), c10::Error);
}

// Moves, prefetches and sinks six batches, and returns how many came through whole.
int round_trips(c10::Device device) {
  std::atomic<int> whole = 0;
  ferry::Sink<std::pair<Tensors, int64_t>> sink(
      [&whole](const std::pair<Tensors, int64_t>& batch) { whole += holds(batch.first, batch.second) ? 1 : 0; });
  int64_t seed = 0;
  for (const Tensors& batch : ferry::prefetch(Refilled{6}, device)) {
    const Tensors host = ferry::to_async(ferry::to(batch, sim_device(3)), c10::kCPU).result();
    sink.put({ferry::to(ferry::to(ferry::to(host, device), c10::kCPU), device), seed++});
  }
  sink.close();
  return whole;
}

TEST(Threads, EightShareDevicesStreamsAndStaging) {
  sim_device();
  const StagingLimit limit(2 << 20);
  std::array<int, 8> whole{};
  {
    std::vector<std::jthread> threads;
    threads.reserve(whole.size());
    for (size_t index = 0; index < whole.size(); ++index) {
      threads.emplace_back([index, &whole] {
        const c10::Device device = sim_device(static_cast<c10::DeviceIndex>(index % 3));
        const auto& backend = *c10::impl::getDeviceGuardImpl(device.type());
        const c10::StreamGuard stream(index < 4 ? backend.getStream(device) : backend.getNewStream(device));
        whole[index] = round_trips(device);
      });
    }
  }
  for (const int count : whole) EXPECT_EQ(count, 6);
  EXPECT_LE(ferry::stats().staging_bytes, 2 << 20);
}

TEST(Faults, EachOneIsThrownAndSurvived) {
  using ferry::sim::Fault;
  const c10::Device device = sim_device();
  for (const Fault fault : {Fault::kDeviceAllocation, Fault::kCopy}) {
    int thrown = 0;
    for (int64_t nth = 1;; nth += 3) {
      ferry::sim::inject_fault(fault, nth);
      try {
        int64_t seed = 0;
        for (const Tensors& batch : ferry::prefetch(Refilled{2}, device)) {
          EXPECT_TRUE(holds(ferry::to_async(batch, c10::kCPU).result(), seed++));
        }
      } catch (const c10::Error&) {
        ++thrown;
      }
      const bool fired = ferry::sim::fault_fired(fault);
      ferry::sim::inject_fault(fault, 0);
      ASSERT_TRUE(holds(ferry::to(ferry::to(mixed_batch(nth), device), c10::kCPU), nth));
      if (!fired) break;
    }
    EXPECT_GT(thrown, 0);
  }
}

}  // namespace
