#include "core/weights/residency.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "core/weights/call_order.h"

namespace ferry::core {
namespace {

Residency plan_for_separate_blocks(const std::vector<size_t>& sizes, size_t budget) {
  std::vector<std::vector<size_t>> blocks;
  blocks.reserve(sizes.size());
  for (size_t unit = 0; unit < sizes.size(); ++unit) blocks.push_back({unit});
  return plan_residency(sizes, blocks, budget);
}

TEST(OffloadPlan, SpreadsResidentBlocksBesideTwoSlots) {
  const Residency plan = plan_for_separate_blocks(std::vector<size_t>(9, 100), 500);
  EXPECT_EQ(plan.slot_bytes, 200U);
  EXPECT_EQ(std::ranges::count(plan.resident, true), 3);
  EXPECT_EQ(std::ranges::adjacent_find(plan.resident, std::logical_and()), plan.resident.end());
}

TEST(OffloadPlan, KeepsAnOutsizedBlockToShrinkTheSlots) {
  const Residency plan = plan_for_separate_blocks({500, 100, 100, 100, 100, 100}, 700);
  EXPECT_EQ(plan.resident, (std::vector<bool>{true, false, false, false, false, false}));
  EXPECT_EQ(plan.slot_bytes, 200U);
}

TEST(OffloadPlan, StaysInBudgetAndHoldsEveryStreamedBlock) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): failures must repeat
  for (int round = 0; round < 2000; ++round) {
    std::vector<size_t> sizes(1 + random() % 12);
    for (size_t& size : sizes) size = 1 + random() % (random() % 2 == 0 ? 10 : 1000);
    const size_t budget = std::ranges::max(sizes) + random() % 2000;
    const Residency plan = plan_for_separate_blocks(sizes, budget);
    size_t used = plan.slot_bytes;
    for (size_t unit = 0; unit < sizes.size(); ++unit) {
      used += plan.resident[unit] ? sizes[unit] : 0;
      ASSERT_TRUE(plan.resident[unit] || sizes[unit] <= plan.slot_bytes);
    }
    ASSERT_LE(used, budget);
  }
}

// How many calls of the forward were not expected.
int surprises_in(CallOrder& order, const std::vector<size_t>& forward) {
  int surprises = 0;
  for (const size_t unit : forward) {
    surprises += order.upcoming().front() != unit ? 1 : 0;
    order.observe(unit);
  }
  order.end_forward(/*whole=*/true);
  return surprises;
}

TEST(OffloadOrder, LearnsRepeatsAndLoopsInOnePassAndKeepsThem) {
  CallOrder order(6);
  const std::vector<size_t> forward{3, 1, 2, 1, 2, 1, 2, 0, 0, 3};
  EXPECT_GT(surprises_in(order, forward), 0);
  for (int round = 0; round < 5000; ++round) ASSERT_EQ(surprises_in(order, forward), 0) << round;
}

TEST(OffloadOrder, ExpectsADecoderToRepeatAfterItsEncoder) {
  CallOrder order(6);
  for (int round = 0; round < 3; ++round) {
    surprises_in(order, {0, 1, 2});
    EXPECT_LE(surprises_in(order, {3, 4, 5}), 1);
    for (int step = 0; step < 4; ++step) EXPECT_EQ(surprises_in(order, {3, 4, 5}), 0);
  }
}

}  // namespace
}  // namespace ferry::core
