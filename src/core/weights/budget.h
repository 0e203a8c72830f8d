// Spends the budgets: decides which weights stay on the device, in host memory and on disk. It is a pure function.
//
// Note [A larger budget never moves more]
// Each further byte goes to the first of these that is not full, and none is ever taken from an earlier one:
//  1. Two slots for the dense blocks, and two for a few experts. Until they are full, nothing is resident.
//  2. Resident dense weights, the most used first.
//  3. Two slots for whole layers of experts, which a prompt needs to overlap its copies.
//  4. The caches of experts.
// A block that is much larger than the others may be resident instead of setting the size of the slots. Each such
// choice is tried, and the one that moves least wins.
#pragma once

#include <map>
#include <optional>

#include "core/weights/division.h"

namespace ferry::core {

struct Budgets {
  size_t on_device;
  std::optional<size_t> on_host{};
  std::string name = "The budget";  // of `on_device`, in errors
  bool keeps_weights = true;        // whether to take more of `on_device` than two slots
  bool caches_experts = true;
  bool expects_batches = false;  // which use all experts, so slots for whole layers come before resident weights
};

struct OffloadPlan {
  struct Unit {
    std::vector<size_t> weights;
    Access access;
    size_t rows;
    size_t cache;  // if it holds experts
    double uses;
    bool on_disk = false;
  };

  std::vector<Unit> units;                         // the streamed weights; all others are resident
  std::map<size_t, std::vector<size_t>> units_of;  // by a block's id
  SlotSizes slots;
  size_t spare_host_bytes = 0;
};

// Throws a ValueError that says how much is needed if a budget is too small.
OffloadPlan plan_offload(std::vector<BudgetItem> weights, std::span<const Block> blocks, const Budgets& budgets);

}  // namespace ferry::core
