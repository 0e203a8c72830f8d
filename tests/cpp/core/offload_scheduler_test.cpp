#include "core/weights/streamer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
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
    StoreSpec spec{.units = {},
                   .read = [](size_t index) { return values_of(index / 2, index % 2); },
                   .spare_host_bytes = kSlotBytes,
                   .slab_bytes = 4096};
    for (size_t unit = 0; unit < kUnits; ++unit) {
      spec.units.push_back({{{"a", values_of(unit, 0)}, {"b", values_of(unit, 1)}}, GetParam() == WeightsFrom::Reader});
    }
    streamer = std::make_shared<WeightStreamer>(device, std::move(spec));
    scheduler = &streamer->scheduler;
    if (GetParam() == WeightsFrom::PageableSlabs) sim::set_pinned_limit(0);
    for (size_t index = 0; index < 2 * kUnits && GetParam() != WeightsFrom::Reader; ++index) {
      scheduler->write(index, values_of(index / 2, index % 2));
    }
    sim::set_pinned_limit(std::nullopt);
    scheduler->open({kSlotBytes});
  }

  bool reads_right(size_t unit, Pass pass = Pass::Forward) {
    WeightLoan loan;
    scheduler->lend({&unit, 1}, pass, loan);
    const std::vector<at::Tensor> weights{loan.weights.at(0).tensor(nullptr).clone(),
                                          loan.weights.at(1).tensor(nullptr).clone()};
    scheduler->give_back(std::move(loan), {.run_ahead = true});
    return weights.at(0).cpu().equal(values_of(unit, 0)) && weights.at(1).cpu().equal(values_of(unit, 1));
  }

  const c10::Device device{c10::kPrivateUse1, 1};
  std::shared_ptr<WeightStreamer> streamer;
  WeightScheduler* scheduler = nullptr;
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
  const at::Tensor view = loan.weights.at(1).tensor(nullptr).narrow(0, 5, 10);
  scheduler->give_back(std::move(loan), {.run_ahead = true});
  for (size_t other = 0; other < kUnits; ++other) EXPECT_TRUE(reads_right(other));
  streamer.reset();
  EXPECT_TRUE(view.cpu().equal(values_of(unit, 1).narrow(0, 5, 10)));
}

TEST_P(OffloadScheduler, NestedLoansMayOutgrowTheSlots) {
  std::vector<WeightLoan> loans(kUnits);
  for (size_t unit = 0; unit < kUnits; ++unit) scheduler->lend({&unit, 1}, Pass::Forward, loans[unit]);
  for (size_t unit = 0; unit < kUnits; ++unit) {
    EXPECT_TRUE(loans[unit].weights.at(0).tensor(nullptr).cpu().equal(values_of(unit, 0)));
  }
  EXPECT_THROW(scheduler->close(), c10::Error);
  for (WeightLoan& loan : loans) scheduler->give_back(std::move(loan), {});
  scheduler->close();
  EXPECT_TRUE(scheduler->read(11).equal(values_of(5, 1)));
}

TEST_P(OffloadScheduler, ThreadsRunBackwardsThroughViewsAndCastsOfTheWeights) {
  const auto wrong_gradients = [this] {
    const c10::StreamGuard guard(c10::impl::getDeviceGuardImpl(device.type())->getNewStream(device, 0));
    int wrong = 0;
    for (int step = 0; step < 5; ++step) {
      const at::Tensor x = at::ones({4}, at::device(device).dtype(at::kDouble)).set_requires_grad(true);
      at::Tensor y = x;
      at::Tensor expected = at::ones({4}, at::kDouble);
      streamer->run_forward(/*whole=*/true, [&] {
        for (size_t unit = 0; unit < kUnits; ++unit) {
          WeightStreamer::Replaced replaced;
          const auto multiply = [&] {
            y = y * streamer->lent(2 * unit).narrow(0, 1, 4) *
                streamer->lent(2 * unit + 1).to(at::kDouble).narrow(0, 0, 4);
          };
          streamer->with_weights({&unit, 1}, {}, multiply, replaced);
          expected = expected * values_of(unit, 0).narrow(0, 1, 4) * values_of(unit, 1).narrow(0, 0, 4);
        }
      });
      y.sum().backward();
      wrong += x.grad().cpu().allclose(expected) ? 0 : 1;
    }
    return wrong;
  };
  auto other = std::async(std::launch::async, wrong_gradients);
  EXPECT_EQ(wrong_gradients() + other.get(), 0);
}

TEST_P(OffloadScheduler, AWriteToALentWeightReachesTheStore) {
  const size_t unit = 1;
  WeightStreamer::Replaced replaced;
  streamer->with_weights({&unit, 1}, {}, [&] { streamer->lent(2).variable_data().narrow(0, 0, 1).zero_(); }, replaced);
  EXPECT_EQ(streamer->read(2)[0].item<int>(), 0);
  EXPECT_TRUE(replaced.empty());
}

INSTANTIATE_TEST_SUITE_P(Sources, OffloadScheduler,
                         testing::Values(WeightsFrom::PinnedSlabs, WeightsFrom::PageableSlabs, WeightsFrom::Reader));

}  // namespace
}  // namespace ferry::core
