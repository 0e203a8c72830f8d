#include <ATen/ops/full.h>
#include <c10/core/StreamGuard.h>
#include <ferry/sim.h>
#include <ferry/stats.h>
#include <gtest/gtest.h>

#include <deque>
#include <future>

#include "core/activations/saved_activation.h"

namespace ferry::core {
namespace {

constexpr int64_t kActivationElements = 64 << 10;
constexpr int kSaves = 12;

// Saves tensors as a forward would, reads them in reverse, and counts those that are wrong.
int wrong_activations(c10::Device device, ActivationBudget budget, int first_value) {
  const c10::StreamGuard guard(c10::impl::getDeviceGuardImpl(device.type())->getNewStream(device, 0));
  std::deque<SavedActivation> saved;
  for (int index = 0; index < kSaves; ++index) {
    const at::Tensor tensor = at::full({kActivationElements}, first_value + index, at::device(device).dtype(at::kInt));
    saved.emplace_back(tensor.narrow(0, index, 100).variable_data(), /*may_leave=*/true, budget);
  }
  end_offloaded_forward();
  int wrong = 0;
  for (; !saved.empty(); saved.pop_back()) {
    const int expected = first_value + static_cast<int>(saved.size()) - 1;
    wrong += saved.back().unpack().cpu().equal(at::full({100}, expected, at::kInt)) ? 0 : 1;
  }
  return wrong;
}

TEST(Activations, TheyLeaveAndComeBackUnderAnyBudget) {
  sim::enable(2);
  for (const ActivationBudget budget : {ActivationBudget(0), ActivationBudget(size_t{1} << 20U), ActivationBudget()}) {
    EXPECT_EQ(wrong_activations({c10::kPrivateUse1, 1}, budget, 0), 0);
    EXPECT_GT(stats().pinned_bytes, stats().staging_bytes);
  }
}

TEST(Activations, ThreadsOnTheirOwnStreamsShareTheScheduler) {
  sim::enable(2);
  std::vector<std::future<int>> threads;
  for (const int first_value : {0, 100, 200}) {
    threads.push_back(std::async(std::launch::async, wrong_activations, c10::Device(c10::kPrivateUse1, 1),
                                 ActivationBudget(size_t{512} << 10U), first_value));
  }
  for (auto& thread : threads) EXPECT_EQ(thread.get(), 0);
}

}  // namespace
}  // namespace ferry::core
