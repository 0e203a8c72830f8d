#include "core/offload/scheduler.h"

#include <ATen/ops/arange.h>
#include <c10/core/StreamGuard.h>
#include <ferry/sim.h>
#include <gtest/gtest.h>

#include <future>
#include <random>

namespace ferry::core {
namespace {

enum class WeightsFrom { PinnedSlabs, PageableSlabs, Reader };

class OffloadScheduler : public testing::TestWithParam<WeightsFrom> {
 protected:
  static constexpr size_t kUnits = 6;
  static constexpr size_t kSlotBytes = size_t{24} * 1024;

  static at::Tensor values_of(size_t unit, size_t weight) {
    const auto first = static_cast<int64_t>(100000 * unit + 10000 * weight);
    return at::arange(first, first + 300 + 200 * static_cast<int64_t>(unit + weight), at::kInt);
  }

  void SetUp() override {
    sim::enable(2);
    std::vector<UnitSpec> units;
    units.reserve(kUnits);
    for (size_t unit = 0; unit < kUnits; ++unit) {
      units.push_back({{values_of(unit, 0), values_of(unit, 1)}, GetParam() == WeightsFrom::Reader});
    }
    scheduler.emplace(device, units, values_of, /*slab_bytes=*/4096);
    if (GetParam() == WeightsFrom::PageableSlabs) sim::set_pinned_limit(0);
    for (size_t index = 0; index < 2 * kUnits && GetParam() != WeightsFrom::Reader; ++index) {
      scheduler->write(index / 2, index % 2, values_of(index / 2, index % 2));
    }
    sim::set_pinned_limit(std::nullopt);
    scheduler->open(kSlotBytes);
  }

  bool reads_right(size_t unit) {
    WeightLoan loan;
    std::vector<at::Tensor> weights = scheduler->lend({&unit, 1}, /*in_forward=*/true, loan);
    for (at::Tensor& weight : weights) weight = weight.clone();
    scheduler->give_back(std::move(loan), /*run_ahead=*/true);
    return weights.at(0).cpu().equal(values_of(unit, 0)) && weights.at(1).cpu().equal(values_of(unit, 1));
  }

  const c10::Device device{c10::kPrivateUse1, 1};
  std::optional<WeightScheduler> scheduler;
};

TEST_P(OffloadScheduler, ThreadsOnTheirOwnStreamsReadTheRightWeightsInAnyOrder) {
  const auto wrong_reads = [this](unsigned seed) {
    const c10::StreamGuard guard(c10::impl::getDeviceGuardImpl(device.type())->getNewStream(device, 0));
    std::mt19937 random(seed);
    int wrong = 0;
    for (int call = 1; call <= 120; ++call) {
      wrong += reads_right(seed == 0 ? call % kUnits : random() % kUnits) ? 0 : 1;
      if (call % kUnits == 0) scheduler->end_forward(/*whole=*/true);
    }
    return wrong;
  };
  std::vector<std::future<int>> threads;
  for (const unsigned seed : {0U, 1U, 2U}) threads.push_back(std::async(std::launch::async, wrong_reads, seed));
  for (auto& thread : threads) EXPECT_EQ(thread.get(), 0);
}

TEST_P(OffloadScheduler, AViewOutlivesItsLoanAndTheScheduler) {
  const size_t unit = 2;
  WeightLoan loan;
  const at::Tensor view = scheduler->lend({&unit, 1}, /*in_forward=*/true, loan).at(1).narrow(0, 5, 10);
  scheduler->give_back(std::move(loan), /*run_ahead=*/true);
  for (size_t other = 0; other < kUnits; ++other) EXPECT_TRUE(reads_right(other));
  scheduler.reset();
  EXPECT_TRUE(view.cpu().equal(values_of(unit, 1).narrow(0, 5, 10)));
}

TEST_P(OffloadScheduler, NestedLoansMayOutgrowTheSlots) {
  std::vector<WeightLoan> loans(kUnits);
  std::vector<at::Tensor> weights;
  weights.reserve(kUnits);
  for (size_t unit = 0; unit < kUnits; ++unit) weights.push_back(scheduler->lend({&unit, 1}, true, loans[unit]).at(0));
  for (size_t unit = 0; unit < kUnits; ++unit) EXPECT_TRUE(weights[unit].cpu().equal(values_of(unit, 0)));
  EXPECT_THROW(scheduler->close(), c10::Error);
  weights.clear();
  for (WeightLoan& loan : loans) scheduler->give_back(std::move(loan), /*run_ahead=*/false);
  scheduler->close();
  EXPECT_TRUE(scheduler->read(5, 1).equal(values_of(5, 1)));
}

INSTANTIATE_TEST_SUITE_P(Sources, OffloadScheduler,
                         testing::Values(WeightsFrom::PinnedSlabs, WeightsFrom::PageableSlabs, WeightsFrom::Reader));

}  // namespace
}  // namespace ferry::core
