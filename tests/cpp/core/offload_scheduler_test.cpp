#include "core/weights/scheduler.h"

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
    StoreSpec spec{
        .units = {}, .read = [](size_t index) { return values_of(index / 2, index % 2); }, .slab_bytes = 4096};
    for (size_t unit = 0; unit < kUnits; ++unit) {
      spec.units.push_back({{{"a", values_of(unit, 0)}, {"b", values_of(unit, 1)}}, GetParam() == WeightsFrom::Reader});
    }
    scheduler.emplace(device, std::move(spec));
    if (GetParam() == WeightsFrom::PageableSlabs) sim::set_pinned_limit(0);
    for (size_t index = 0; index < 2 * kUnits && GetParam() != WeightsFrom::Reader; ++index) {
      scheduler->write(index, values_of(index / 2, index % 2));
    }
    sim::set_pinned_limit(std::nullopt);
    scheduler->open(kSlotBytes);
  }

  bool reads_right(size_t unit, Pass pass = Pass::Forward) {
    WeightLoan loan;
    scheduler->lend({&unit, 1}, pass, loan);
    const std::vector<at::Tensor> weights{loan.weights.at(0).tensor().clone(), loan.weights.at(1).tensor().clone()};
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
      wrong += reads_right(seed == 0 ? call % kUnits : random() % kUnits, seed == 2 ? Pass::Backward : Pass::Forward)
                   ? 0
                   : 1;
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
  scheduler->lend({&unit, 1}, Pass::Forward, loan);
  const at::Tensor view = loan.weights.at(1).tensor().narrow(0, 5, 10);
  scheduler->give_back(std::move(loan), /*run_ahead=*/true);
  for (size_t other = 0; other < kUnits; ++other) EXPECT_TRUE(reads_right(other));
  scheduler.reset();
  EXPECT_TRUE(view.cpu().equal(values_of(unit, 1).narrow(0, 5, 10)));
}

TEST_P(OffloadScheduler, NestedLoansMayOutgrowTheSlots) {
  std::vector<WeightLoan> loans(kUnits);
  for (size_t unit = 0; unit < kUnits; ++unit) scheduler->lend({&unit, 1}, Pass::Forward, loans[unit]);
  for (size_t unit = 0; unit < kUnits; ++unit) {
    EXPECT_TRUE(loans[unit].weights.at(0).tensor().cpu().equal(values_of(unit, 0)));
  }
  EXPECT_THROW(scheduler->close(), c10::Error);
  for (WeightLoan& loan : loans) scheduler->give_back(std::move(loan), /*run_ahead=*/false);
  scheduler->close();
  EXPECT_TRUE(scheduler->read(11).equal(values_of(5, 1)));
}

INSTANTIATE_TEST_SUITE_P(Sources, OffloadScheduler,
                         testing::Values(WeightsFrom::PinnedSlabs, WeightsFrom::PageableSlabs, WeightsFrom::Reader));

}  // namespace
}  // namespace ferry::core
