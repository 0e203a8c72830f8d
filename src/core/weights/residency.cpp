#include "core/weights/residency.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace ferry::core {
namespace {

// Streaming a unit this many times smaller than a slot costs more in driver calls than it saves in memory.
constexpr size_t kMinorUnitRatio = 16;

class ResidencyPlanner {
 public:
  ResidencyPlanner(std::span<const size_t> unit_bytes, std::span<const std::vector<size_t>> blocks)
      : unit_bytes_(unit_bytes), blocks_(blocks), resident_(unit_bytes.size(), false) {}

  size_t kept_bytes() const { return kept_bytes_; }
  size_t streamed_bytes() const { return std::reduce(unit_bytes_.begin(), unit_bytes_.end()) - kept_bytes_; }
  const std::vector<bool>& resident() const { return resident_; }

  // The bytes that each block has to stream, largest first.
  std::vector<size_t> block_sizes() const {
    std::vector<size_t> sizes;
    sizes.reserve(blocks_.size());
    for (const auto& block : blocks_) sizes.push_back(streamed_by(block));
    std::ranges::sort(sizes, std::greater());
    return sizes;
  }

  void keep_blocks_above(size_t bytes) {
    for (const auto& block : blocks_) {
      if (streamed_by(block) <= bytes) continue;
      for (const size_t unit : block) keep(unit);
    }
  }

  // Makes more units resident, up to `limit` bytes in all: tiny ones, then an even spread, then any that still fit.
  void fill(size_t limit, size_t slot) {
    const auto keep_if_fits = [&](size_t unit) {
      if (kept_bytes_ + unit_bytes_[unit] <= limit) keep(unit);
    };
    for (size_t unit = 0; unit < resident_.size(); ++unit) {
      if (unit_bytes_[unit] <= slot / kMinorUnitRatio) keep_if_fits(unit);
    }
    // Copies catch up while a resident block computes. Several such blocks in a row would leave the link idle.
    const double fraction = static_cast<double>(limit - kept_bytes_) / static_cast<double>(streamed_bytes() + 1);
    double credit = 0;
    for (size_t unit = 0; unit < resident_.size(); ++unit) {
      if (resident_[unit]) continue;
      const auto bytes = static_cast<double>(unit_bytes_[unit]);
      credit += fraction * bytes;
      if (credit < bytes) continue;
      credit -= bytes;
      keep_if_fits(unit);
    }
    for (size_t unit = resident_.size(); unit-- > 0;) keep_if_fits(unit);
  }

 private:
  size_t streamed_by(const std::vector<size_t>& block) const {
    size_t bytes = 0;
    for (const size_t unit : block) bytes += resident_.at(unit) ? 0 : unit_bytes_[unit];
    return bytes;
  }

  void keep(size_t unit) {
    if (!resident_[unit]) kept_bytes_ += unit_bytes_[unit];
    resident_[unit] = true;
  }

  std::span<const size_t> unit_bytes_;
  std::span<const std::vector<size_t>> blocks_;
  std::vector<bool> resident_;
  size_t kept_bytes_ = 0;
};

}  // namespace

Residency plan_residency(std::span<const size_t> unit_bytes, std::span<const std::vector<size_t>> blocks,
                         size_t budget) {
  const ResidencyPlanner all_streamed(unit_bytes, blocks);
  if (all_streamed.streamed_bytes() <= budget) return {std::vector<bool>(unit_bytes.size(), true), 0};

  std::vector<size_t> sizes = all_streamed.block_sizes();
  const size_t largest = sizes.at(0);
  const size_t largest_pair = largest + (sizes.size() > 1 ? sizes[1] : 0);
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());

  // The smaller the slots, the more stays resident. So an outsized block, such as an embedding, is kept if it can be.
  std::ranges::reverse(sizes);
  for (const size_t slot : sizes) {
    ResidencyPlanner planner = all_streamed;
    planner.keep_blocks_above(slot);
    if (planner.kept_bytes() + 2 * slot > budget) continue;
    planner.fill(budget - 2 * slot, slot);
    return {planner.resident(), std::min(budget - planner.kept_bytes(), planner.streamed_bytes())};
  }

  budget = std::max(budget, largest);
  ResidencyPlanner planner = all_streamed;
  planner.fill(budget - (largest_pair <= budget ? largest_pair : largest), largest);
  return {planner.resident(), std::min(budget - planner.kept_bytes(), planner.streamed_bytes())};
}

std::vector<bool> choose_evenly(std::span<const size_t> unit_bytes, size_t limit) {
  ResidencyPlanner planner(unit_bytes, {});
  planner.fill(limit, /*slot=*/0);
  return planner.resident();
}

}  // namespace ferry::core
