// Decides which weights stay on the device. Nothing here touches one.
//
// A unit is a set of weights that are always needed together, and a block is the units that one call needs. Tied
// weights are a unit that belongs to several blocks.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace ferry::core {

struct Residency {
  std::vector<bool> resident;  // for each unit
  size_t slot_bytes = 0;       // the memory through which the others stream
};

// Keeps room for two of the largest streamed block, if `budget` allows it, and as much as fits beside them resident.
// The slots always hold the largest streamed block, whatever the budget.
Residency plan_residency(std::span<const size_t> unit_bytes, std::span<const std::vector<size_t>> blocks,
                         size_t budget);

}  // namespace ferry::core
