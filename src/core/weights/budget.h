// Spends the budgets: groups a model's weights into units, and decides which stay on the device, in host memory and on
// disk. Nothing here touches a device. residency.h defines block and unit.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace ferry::core {

// Where a weight may be kept between calls. Any weight may stay on the device if the budget has room.
enum class Tier : uint8_t { Device, Host, HostOrDisk, Disk };

enum class Role : uint8_t {
  Frozen,
  Trainable,  // its tier is Device
  Auxiliary,  // such as a buffer: those of this role stream only if they are many, and do not fit beside two slots
};

struct BudgetItem {
  std::string name;
  size_t bytes;
  Tier tier;
  Role role;
};

struct Budgets {
  c10::Device device;
  std::optional<size_t> on_device{};
  std::optional<size_t> on_host{};
  std::optional<size_t> free_memory{};  // of the device
  bool is_mapped = false;  // a device map has placed the weights of tier Device, so they are not charged to the slots
};

struct Block {
  size_t id;  // the caller's
  std::string label;
  std::vector<size_t> weights;
};

// Finds the blocks that use the weights `streamed`, given the bytes that the slots may take.
using BlockFinder = c10::function_ref<std::vector<Block>(const std::vector<size_t>& streamed, size_t limit)>;

struct OffloadPlan {
  std::vector<std::vector<size_t>> units;          // the streamed weights; all others are resident
  std::vector<bool> on_disk;                       // for each unit
  std::map<size_t, std::vector<size_t>> units_of;  // by a block's id
  size_t slot_bytes = 0;
  size_t spare_host_bytes = 0;
};

// Throws a ValueError that says how much is needed if a budget is too small.
OffloadPlan plan_offload(const std::vector<BudgetItem>& weights, const Budgets& budgets, BlockFinder find_blocks);

}  // namespace ferry::core
