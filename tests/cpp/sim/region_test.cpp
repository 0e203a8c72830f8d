#include "sim/checker/region.h"

#include <gtest/gtest.h>

#include <array>
#include <bitset>
#include <random>

namespace ferry::sim {
namespace {

constexpr size_t kArenaBytes = 1024;

struct Sample {
  Region region;
  std::bitset<kArenaBytes> bytes;
};

Sample random_sample(std::mt19937& random, std::byte* arena) {
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  const std::array<int64_t, 3> sizes{below(5), 1 + below(4), 1 + below(4)}, strides{below(24), below(9), below(3)};
  const auto dtype = below(2) == 0 ? at::kByte : at::kFloat;
  const auto width = static_cast<int64_t>(c10::elementSize(dtype));
  const int64_t offset = below(64);
  Sample sample{Region({arena + offset, sizes, strides, dtype, false}), {}};
  for (int64_t i = 0; i < sizes[0] * sizes[1] * sizes[2] * width; ++i) {
    const int64_t element = i / width;
    const int64_t index = element / (sizes[1] * sizes[2]) * strides[0] + element / sizes[2] % sizes[1] * strides[1] +
                          element % sizes[2] * strides[2];
    sample.bytes.set(offset + index * width + i % width);
  }
  return sample;
}

TEST(Region, AgreesWithListingEveryByte) {
  std::array<std::byte, kArenaBytes> arena{};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test has to be repeatable.
  for (int round = 0; round < 20000; ++round) {
    const Sample a = random_sample(random, arena.data()), b = random_sample(random, arena.data());
    ASSERT_EQ(a.region.overlaps(b.region), (a.bytes & b.bytes).any()) << round;
    if (a.region.contains(b.region)) {
      ASSERT_EQ(a.bytes & b.bytes, b.bytes) << round;
    }
  }
}

}  // namespace
}  // namespace ferry::sim
