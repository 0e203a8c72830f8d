#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <c10/core/StreamGuard.h>
#include <ferry/sim.h>
#include <gtest/gtest.h>

#include <future>
#include <random>

#include "core/weights/streamer.h"

namespace ferry::core {
namespace {

constexpr size_t kExpertLayers = 3;
constexpr int64_t kExpertsPerLayer = 8;
constexpr int64_t kExpertElements = 50;

at::Tensor experts_of(size_t layer) {
  const auto first = static_cast<int64_t>(1000 * layer);
  return at::arange(first, first + kExpertsPerLayer * kExpertElements, at::kInt).view({kExpertsPerLayer, -1});
}

// Reads random experts of each layer in turn, in place or as a piece, and counts those that are wrong.
int wrong_experts(WeightStreamer& streamer, unsigned seed) {
  const c10::Device device = streamer.scheduler.device;
  const c10::StreamGuard guard(c10::impl::getDeviceGuardImpl(device.type())->getNewStream(device, 0));
  std::mt19937 random(seed);
  int wrong = 0;
  for (size_t call = 0; call < 90; ++call) {
    const size_t layer = call % kExpertLayers;
    const Rows rows{random() % 4, 4 + random() % 4};
    const auto last = static_cast<int64_t>(rows[1]);
    at::Tensor seen;
    WeightStreamer::Replaced replaced;
    if (random() % 3 == 0) {
      streamer.with_piece({&layer, 1}, rows, true, [&](const auto& pieces) { seen = pieces.at(0)[1].clone(); });
    } else {
      streamer.with_weights({&layer, 1}, rows, [&] { seen = streamer.lent(layer)[last].clone(); }, replaced);
    }
    wrong += seen.cpu().equal(experts_of(layer)[last]) ? 0 : 1;
  }
  return wrong;
}

TEST(RoutedExperts, ThreadsGetTheirOwnFromHostMemoryOrAReaderAndFromTheCache) {
  sim::enable(2);
  StoreSpec spec{.units = {}, .read = experts_of};
  for (size_t layer = 0; layer < kExpertLayers; ++layer) {
    spec.units.push_back({{{"experts", experts_of(layer)}}, layer > 0, Access::Experts, kExpertsPerLayer, layer});
  }
  const auto streamer = std::make_shared<WeightStreamer>(c10::Device(c10::kPrivateUse1, 1), std::move(spec));
  streamer->scheduler.write(0, experts_of(0));
  streamer->scheduler.open({0, 4096, {3, 5, 0}});
  auto other = std::async(std::launch::async, wrong_experts, std::ref(*streamer), 1);
  EXPECT_EQ(wrong_experts(*streamer, 2) + other.get(), 0);
  EXPECT_GT(streamer->scheduler.traffic().hits, 0U);
}

}  // namespace
}  // namespace ferry::core
