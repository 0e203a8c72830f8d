#include "core/weights/expert_cache.h"

#include <algorithm>
#include <cmath>

namespace ferry::core {
namespace {

// A use counts half after so many uses per entry.
constexpr double kHalfLife = 4;
constexpr double kLargestWeight = 1e100;

}  // namespace

std::optional<size_t> ExpertCache::find(Expert expert, uint64_t revision) const {
  const auto found = records_.find(expert);
  const std::optional<size_t> entry = found == records_.end() ? std::nullopt : found->second.entry;
  return entry && entries_[*entry].revision == revision ? entry : std::nullopt;
}

void ExpertCache::count(std::span<const Expert> experts) {
  if (entries_.empty()) return;
  weight_ *=
      std::exp2(std::min(1.0, static_cast<double>(experts.size()) / (kHalfLife * static_cast<double>(capacity()))));
  for (const Expert expert : experts) records_[expert].rank += weight_;
  if (weight_ < kLargestWeight) return;
  for (auto& [expert, record] : records_) record.rank /= weight_;
  weight_ = 1;
}

std::optional<size_t> ExpertCache::make_room(Expert expert, bool may_displace) {
  if (entries_.empty()) return std::nullopt;
  Record& record = records_[expert];
  if (!record.entry) {
    const auto rank_of = [this](const Entry& entry) { return entry.expert ? records_.at(*entry.expert).rank : -1.0; };
    const auto lowest = std::ranges::min_element(entries_, {}, rank_of);
    if (rank_of(*lowest) >= (may_displace ? record.rank : 0)) return std::nullopt;
    if (const std::optional<Expert> displaced = lowest->expert) records_.at(*displaced).entry.reset();
    record.entry = lowest - entries_.begin();
  }
  entries_[record.entry.value()] = {expert, std::nullopt};
  return record.entry;
}

void ExpertCache::enter(size_t entry, Expert expert, uint64_t revision) {
  if (entries_[entry].expert == expert) entries_[entry].revision = revision;
}

}  // namespace ferry::core
