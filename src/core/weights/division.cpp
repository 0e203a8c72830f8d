#include "core/weights/division.h"

#include <algorithm>
#include <map>

#include "core/memory/tensors.h"

namespace ferry::core {
namespace {

// Each piece costs host time, so a matrix runs in at most so many, unless they are large enough to hide that time.
constexpr size_t kPiecesPerMatrix = 32;
constexpr size_t kLargePiece = size_t{16} << 20U;
// A token's experts then fit in one piece or two.
constexpr size_t kPiecesPerLayerOfExperts = 8;

size_t divide_up(size_t total, size_t parts) { return (total + parts - 1) / parts; }

}  // namespace

Division::Division(std::span<const BudgetItem> weights, std::span<const Block> blocks, bool with_auxiliary,
                   size_t limit) {
  std::vector<size_t> bytes;  // none for a weight that stays
  for (const BudgetItem& weight : weights) {
    const bool stays = weight.tier == Tier::Device || (weight.role == Role::Auxiliary && !with_auxiliary);
    if (stays && weight.role == Role::Auxiliary) auxiliary_bytes += weight.bytes;
    bytes.push_back(stays ? 0 : weight.bytes);
    exact += bytes.back();
  }
  add_blocks(blocks, bytes, limit);
  add_units(weights, bytes);
  for (Use& use : uses) measure(use);
}

void Division::add_blocks(std::span<const Block> blocks, const std::vector<size_t>& bytes, size_t limit) {
  for (const Block& block : blocks) {
    size_t total = 0;
    for (const size_t weight : block.weights) total += bytes.at(weight);
    if (!block.parts.empty() && total > (block.is_stage ? limit / 2 : limit)) {
      add_blocks(block.parts, bytes, limit);
    } else if (total > 0) {
      uses.push_back({.block = &block, .exact = total});
    }
  }
}

void Division::add_units(std::span<const BudgetItem> weights, const std::vector<size_t>& bytes) {
  std::vector<std::vector<size_t>> users(weights.size());
  for (size_t use = 0; use < uses.size(); ++use) {
    for (const size_t weight : uses[use].block->weights) users[weight].push_back(use);
  }
  std::map<std::pair<std::vector<size_t>, Tier>, size_t> numbers;
  for (size_t weight = 0; weight < weights.size(); ++weight) {
    if (bytes[weight] == 0) continue;
    TORCH_CHECK_VALUE(!users[weight].empty(), "No block has '", weights[weight].name, "'.");
    const auto [found, is_new] = numbers.try_emplace({users[weight], weights[weight].tier}, units.size());
    if (is_new) units.emplace_back();
    Unit& unit = units[found->second];
    for (const size_t use : is_new ? users[weight] : std::vector<size_t>()) {
      const Block* block = uses[use].block;
      uses[use].units.push_back(found->second);
      unit.uses = std::max(unit.uses, block->uses);
      // A table that is tied to the head needs rows for both, and is loaded ahead for the head.
      const bool has_rows = unit.user != nullptr && unit.user->access != Access::Whole;
      if (!has_rows || block->access == Access::Pieces) unit.user = block;
    }
    unit.weights.push_back(weight);
    unit.exact += bytes[weight];
    unit.padded += align_up(bytes[weight]);
    unit.row += align_up(bytes[weight] / unit.user->rows);
  }
}

void Division::measure(Use& use) const {
  size_t row = 0;
  for (const size_t unit : use.units) {
    use.whole += units[unit].padded;
    row += units[unit].row;
  }
  const Block& block = *use.block;
  use.usual = use.minimum = use.whole;
  if (block.access == Access::Pieces || block.access == Access::Lookup) {
    use.usual = use.minimum = std::max(row, align_up(std::min(use.whole / kPiecesPerMatrix, kLargePiece)));
  } else if (block.has_pieces) {
    use.minimum = row;
    use.usual = std::min(use.whole, row * divide_up(block.rows, kPiecesPerLayerOfExperts));
  }
}

size_t Division::largest(size_t Use::* measure, bool routed) const {
  size_t most = 0;
  for (const Use& use : uses) most = std::max(most, use.is_routed() == routed ? use.*measure : 0);
  return most;
}

}  // namespace ferry::core
