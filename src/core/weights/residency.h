// Decides which weights are resident, which means that they stay on the device. Nothing here touches a device.
//
// A block is a module whose weights are loaded together for its call. A unit is a set of weights that the same blocks
// use. Most blocks are one unit, and tied weights form a unit that belongs to several blocks.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace ferry::core {

struct Residency {
  std::vector<bool> resident;  // for each unit
  size_t slot_bytes = 0;       // the device memory in which the other units take turns
};

// Reserves slots for two copies of the largest streamed block if `budget` allows it, and spends the rest on resident
// units. The slots hold at least that block, whatever the budget. `blocks` lists the units of each block.
Residency plan_residency(std::span<const size_t> unit_bytes, std::span<const std::vector<size_t>> blocks,
                         size_t budget);

// Chooses units of at most `limit` bytes in all, spread evenly among the others.
std::vector<bool> choose_evenly(std::span<const size_t> unit_bytes, size_t limit);

}  // namespace ferry::core
