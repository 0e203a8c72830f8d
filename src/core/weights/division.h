// Divides the weights that may be streamed into units. Nothing here touches a device.
//
// A block is a module whose weights are loaded together for its call. A unit is a set of weights that the same blocks
// use. Most blocks are one unit, and tied weights form a unit that belongs to several blocks.
#pragma once

#include <span>
#include <string>

#include "core/weights/access.h"

namespace ferry::core {

// Where a weight may be kept between calls. Any weight may stay on the device if the budget has room.
enum class Tier : uint8_t { Device, Host, HostOrDisk, Disk };

enum class Role : uint8_t {
  Frozen,
  Trainable,  // its tier is Device
  Auxiliary,  // such as a buffer: those of this role stream only if they are many, and do not fit beside two slots
  Placed,     // on the device by the user's own wish: it keeps other weights from being resident, but not from slots
};

struct BudgetItem {
  std::string name;
  size_t bytes;
  Tier tier;
  Role role;
};

struct Block {
  size_t id;  // the caller's
  std::string label;
  std::vector<size_t> weights;
  double uses = 1;  // how often a forward moves each of its bytes
  Access access = Access::Whole;
  size_t rows = 1;             // of each weight, unless its access is Whole
  size_t layer = 0;            // the same for experts that share a cache
  bool has_pieces = false;     // its experts can run a few at a time
  std::vector<Block> parts{};  // that take its place if it exceeds the budget
  bool is_stage = false;       // they take its place unless the budget holds it twice
};

struct Division {
  struct Unit {
    std::vector<size_t> weights{};
    size_t exact = 0;   // bytes
    size_t padded = 0;  // as it lies in a slot
    size_t row = 0;     // one row, padded
    double uses = 0;
    const Block* user = nullptr;  // the one that says how it is accessed
  };
  struct Use {
    const Block* block;
    std::vector<size_t> units{};
    size_t exact = 0;
    size_t whole = 0;    // in a slot
    size_t usual = 0;    // the slot in which it runs well
    size_t minimum = 0;  // the slot without which it cannot run

    bool is_routed() const { return block->access == Access::Experts; }
  };

  // Blocks that exceed `limit` are split into their parts.
  Division(std::span<const BudgetItem> weights, std::span<const Block> blocks, bool with_auxiliary, size_t limit);

  // The most that one of the dense blocks, or of the routed ones, takes by this measure.
  size_t largest(size_t Use::* measure, bool routed) const;

  std::vector<Unit> units;
  std::vector<Use> uses;
  size_t exact = 0;
  size_t auxiliary_bytes = 0;  // of those that stay on the device

 private:
  void add_blocks(std::span<const Block> blocks, const std::vector<size_t>& bytes, size_t limit);
  void add_units(std::span<const BudgetItem> weights, const std::vector<size_t>& bytes);
  void measure(Use& use) const;
};

}  // namespace ferry::core
