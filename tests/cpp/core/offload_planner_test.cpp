#include <gtest/gtest.h>

#include <random>

#include "core/weights/budget.h"

namespace ferry::core {
namespace {

// Each block has two weights in a row, and the last block shares the first weight too.
std::vector<Block> pairs_of(const std::vector<size_t>& streamed, size_t /*limit*/) {
  std::vector<Block> blocks;
  for (size_t index = 0; index < streamed.size(); ++index) {
    if (index % 2 == 0) blocks.push_back({blocks.size(), "a block", {}});
    blocks.back().weights.push_back(streamed[index]);
  }
  if (blocks.size() > 1) blocks.back().weights.insert(blocks.back().weights.begin(), streamed.front());
  return blocks;
}

TEST(OffloadPlanner, ARandomModelKeepsToBothBudgetsOrIsRefused) {
  int planned = 0;
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::vector<BudgetItem> weights(2 + random() % 30);
    size_t total = 0;
    for (BudgetItem& weight : weights) {
      weight = {"a weight", 256 * (1 + random() % 40), Tier::HostOrDisk, Role::Frozen};
      total += weight.bytes;
    }
    const size_t on_device = random() % total;
    const size_t on_host = random() % total;
    OffloadPlan plan;
    try {
      plan = plan_offload(weights, {c10::kCPU, on_device, on_host}, pairs_of);
    } catch (const c10::ValueError&) {
      EXPECT_LT(on_device, size_t{3} * 256 * 40) << "seed " << seed;
      continue;
    }
    ++planned;
    std::vector<size_t> unit_bytes(plan.units.size());
    size_t resident = total;
    size_t in_host_memory = 0;
    for (size_t unit = 0; unit < plan.units.size(); ++unit) {
      for (const size_t weight : plan.units[unit]) unit_bytes[unit] += weights[weight].bytes;
      resident -= unit_bytes[unit];
      in_host_memory += plan.on_disk[unit] ? 0 : unit_bytes[unit];
    }
    EXPECT_LE(resident + plan.slot_bytes, on_device) << "seed " << seed;
    EXPECT_EQ(in_host_memory + plan.spare_host_bytes, on_host) << "seed " << seed;
    for (const auto& [block, units] : plan.units_of) {
      size_t needed = 0;
      for (const size_t unit : units) needed += unit_bytes[unit];
      EXPECT_LE(needed, plan.slot_bytes) << "seed " << seed;
    }
  }
  EXPECT_GT(planned, 100);
}

}  // namespace
}  // namespace ferry::core
