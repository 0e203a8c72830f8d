#include <gtest/gtest.h>

#include <random>

#include "core/weights/budget.h"

namespace ferry::core {
namespace {

struct PlannedModel {
  size_t add(size_t bytes, Access access = Access::Whole, size_t rows = 1, double uses = 1) {
    blocks.push_back({blocks.size(), "a block", {weights.size()}, uses, access, rows, blocks.size(), rows > 1});
    blocks.back().has_pieces &= access == Access::Experts;
    weights.push_back({"a weight", bytes, Tier::HostOrDisk, Role::Frozen});
    total += bytes;
    return blocks.size() - 1;
  }

  OffloadPlan plan(size_t on_device, std::optional<size_t> on_host = {}) const {
    return plan_offload(weights, blocks, {on_device, on_host});
  }

  size_t bytes_of(const OffloadPlan::Unit& unit) const {
    size_t bytes = 0;
    for (const size_t weight : unit.weights) bytes += weights[weight].bytes;
    return bytes;
  }

  // What the plan takes of the device, and what a forward then moves.
  std::pair<size_t, double> outcome(const OffloadPlan& plan) const {
    size_t taken = total + plan.slots.dense_bytes + plan.slots.expert_bytes;
    double moved = 0;
    for (const OffloadPlan::Unit& unit : plan.units) {
      const size_t cached = unit.access == Access::Experts ? plan.slots.cached_experts.at(unit.cache) : 0;
      const size_t absent = bytes_of(unit) / unit.rows * (unit.rows - cached);
      taken -= absent;
      moved += unit.uses * static_cast<double>(absent);
    }
    return {taken, moved};
  }

  std::vector<BudgetItem> weights;
  std::vector<Block> blocks;
  size_t total = 0;
};

PlannedModel random_model(unsigned seed) {
  std::mt19937 random(seed);
  PlannedModel model;
  if (random() % 2 == 0) model.add((1 + random() % 8) * 256 * 64, Access::Lookup, 64, 0.001);
  const bool has_experts = random() % 2 == 0;
  for (size_t layers = 2 + random() % 12; layers > 0; --layers) {
    model.add(256 * (1 + random() % (random() % 4 == 0 ? 200 : 20)), Access::Whole, 1, random() % 4 == 0 ? 0.05 : 1);
    if (has_experts) model.add(size_t{256} * 16 * 4, Access::Experts, 16, 0.125);
  }
  if (random() % 2 == 0) model.add((1 + random() % 8) * 256 * 64, Access::Pieces, 64);
  return model;
}

TEST(OffloadPlanner, ARandomModelKeepsToBothBudgetsAndALargerOneNeverMovesMore) {
  for (unsigned seed = 0; seed < 150; ++seed) {
    const PlannedModel model = random_model(seed);
    std::optional<double> earlier;
    for (size_t budget = 0; budget < model.total + 2048; budget += 2048) {
      OffloadPlan plan;
      try {
        plan = model.plan(budget, budget / 3);
      } catch (const c10::ValueError&) {
        ASSERT_FALSE(earlier) << "seed " << seed;
        continue;
      }
      const auto [taken, moved] = model.outcome(plan);
      ASSERT_LE(taken, budget) << "seed " << seed;
      ASSERT_LE(moved, earlier.value_or(moved) + 0.01) << "seed " << seed << ", budget " << budget;
      earlier = moved;
      size_t on_host = plan.spare_host_bytes;
      for (const OffloadPlan::Unit& unit : plan.units) {
        on_host += unit.on_disk ? 0 : model.bytes_of(unit);
        const size_t slots = unit.access == Access::Experts ? plan.slots.expert_bytes : plan.slots.dense_bytes;
        ASSERT_LE(model.bytes_of(unit) / unit.rows, slots) << "seed " << seed;
      }
      ASSERT_EQ(on_host, budget / 3) << "seed " << seed;
    }
    EXPECT_EQ(earlier, 0) << "seed " << seed;
  }
}

TEST(OffloadPlanner, SpreadsResidentBlocksBesideTwoSlots) {
  PlannedModel model;
  for (int block = 0; block < 9; ++block) model.add(1024);
  const OffloadPlan plan = model.plan(size_t{5} * 1024);
  std::vector<size_t> streamed;
  streamed.reserve(plan.units.size());
  for (const OffloadPlan::Unit& unit : plan.units) streamed.push_back(unit.weights.at(0));
  EXPECT_EQ(streamed, (std::vector<size_t>{0, 1, 3, 4, 6, 7}));
  EXPECT_EQ(plan.slots.dense_bytes, 2048U);
}

TEST(OffloadPlanner, KeepsAnOutsizedBlockToShrinkTheSlots) {
  PlannedModel model;
  for (const size_t kibibytes : {5, 1, 1, 1, 1, 1}) model.add(kibibytes << 10U);
  const OffloadPlan plan = model.plan(size_t{7} * 1024);
  EXPECT_TRUE(plan.units_of.at(0).empty());
  EXPECT_EQ(plan.slots.dense_bytes, 2048U);
}

}  // namespace
}  // namespace ferry::core
