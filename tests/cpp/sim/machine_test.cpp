// The simulator from C++ alone, and from several threads for the sanitizers' sake.
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <thread>

#include "ferry/sim.h"
#include "sim/checker/watch.h"
#include "sim/model/link.h"
#include "sim/model/testing.h"

namespace ferry::sim {
namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int64_t kCount = 100;
constexpr size_t kBlockBytes = 100000;

class Sim : public testing::Test {
 protected:
  void SetUp() override { enable(4); }

  static at::Tensor pinned(int64_t count = kCount) {
    return at::empty({count}, at::TensorOptions().pinned_memory(true));
  }
  static at::Tensor on_device() { return at::empty({kCount}, at::Device(kType)); }
  static c10::Stream new_stream(int device = 0) {
    return c10::impl::getDeviceGuardImpl(kType)->getNewStream({kType, static_cast<c10::DeviceIndex>(device)}, -2);
  }

  // Each thread sends numbers there and back through its own pieces of one pinned block. Returns the wrong ones.
  static int round_trips_on_threads() {
    constexpr int kThreads = 4;
    const at::Tensor staging = pinned(kCount * kThreads * 2);
    std::atomic<int> wrong{0};
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int64_t number = 0; number < kThreads; ++number) {
      const at::Tensor up = staging.narrow(0, 2 * number * kCount, kCount);
      const at::Tensor down = staging.narrow(0, (2 * number + 1) * kCount, kCount);
      threads.emplace_back([&, number, up, down] {
        const c10::Stream stream = new_stream(static_cast<int>(number % 2));
        const c10::StreamGuard guard(stream);
        c10::Event event(kType);
        for (int64_t round = 0; round < 30; ++round) {
          const std::vector<float> values(kCount, static_cast<float>(number * 1000 + round));
          std::memcpy(up.mutable_data_ptr(), values.data(), up.nbytes());
          down.copy_(on_device().copy_(up, true).clone(), true);
          event.record(stream);
          if (round % 2 == 0) event.synchronize();
          while (!event.query()) std::this_thread::yield();
          wrong += !std::equal(values.begin(), values.end(), down.const_data_ptr<float>());
        }
      });
    }
    threads.clear();
    return wrong;
  }
};

TEST_F(Sim, ThreadsCopyAndWaitSideBySide) { EXPECT_EQ(round_trips_on_threads(), 0); }

class Checked : public Sim {
 protected:
  void SetUp() override {
#ifdef __SANITIZE_THREAD__
    GTEST_SKIP() << "ThreadSanitizer forbids allocating in any signal handler, and the checker's does";
#endif
    Sim::SetUp();
    start_watching([] { return Site{1}; });
  }

  void TearDown() override {
    if (!IsSkipped()) stop_watching();
  }
};

TEST_F(Checked, ThreadsThatSharePagesRunClean) {
  EXPECT_EQ(round_trips_on_threads(), 0);
  EXPECT_TRUE(take_findings().races.empty());
}

TEST_F(Checked, APlainLoadFromADownloadIsSeen) {
  const at::Tensor host = pinned().copy_(on_device(), true);
  EXPECT_TRUE(std::isnan(*static_cast<const volatile float*>(host.const_data_ptr<float>())));
  const std::vector<Race> races = take_findings().races;
  ASSERT_EQ(races.size(), 1U);
  EXPECT_EQ(races[0].kind, RaceKind::kEarlyRead);
}

TEST_F(Sim, APinnedBlockWithARecordedEventIsNotReusedWhileItsStreamIsHeld) {
  at::HostAllocator* allocator = at::getHostAllocator(kType);
  const c10::Stream stream = new_stream();
  const int64_t held = hold(stream);
  c10::DataPtr block = allocator->allocate(kBlockBytes);
  const void* address = block.get();
  EXPECT_TRUE(allocator->record_event(block.get(), block.get_context(), stream));
  block.clear();
  allocator->empty_cache();
  block = allocator->allocate(kBlockBytes);
  EXPECT_NE(block.get(), address);
  EXPECT_TRUE(release(held));
  stream.synchronize();
  EXPECT_EQ(allocator->allocate(kBlockBytes).get(), address);
}

TEST_F(Sim, OnlyWaitingMovesTheHostsClock) {
  const c10::Stream stream = new_stream();
  const c10::StreamGuard guard(stream);
  const double start = now();
  work(3);
  EXPECT_EQ(now(), start);
  stream.synchronize();
  EXPECT_DOUBLE_EQ(now(), start + 3);
}

TEST(Link, FillsTheFirstGapThatIsLongEnough) {
  Link link;
  EXPECT_EQ(link.book(2, 2), 2);
  EXPECT_EQ(link.book(5, 1), 5);
  EXPECT_EQ(link.book(1, 2), 6);
  EXPECT_EQ(link.book(3, 1), 4);
  EXPECT_EQ(link.book(0, 2), 0);
  EXPECT_EQ(link.book(0, 1), 8);
}

}  // namespace
}  // namespace ferry::sim
