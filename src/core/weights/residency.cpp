#include "core/weights/residency.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <tuple>

namespace ferry::core {
namespace {

// Copies catch up while a kept block computes, and several such blocks in a row would leave the link idle. So among
// like candidates, the kept ones are moved to equal distances.
void spread_evenly(std::span<Candidate> candidates, const std::vector<size_t>& open) {
  std::map<std::pair<size_t, double>, std::vector<Candidate*>> alike;
  for (const size_t index : open) {
    alike[{candidates[index].bytes, candidates[index].uses}].push_back(&candidates[index]);
  }
  for (const auto& [kind, group] : alike) {
    const auto kept = static_cast<size_t>(std::ranges::count_if(group, &Candidate::is_kept));
    for (size_t place = 0; place < group.size(); ++place) {
      group[place]->is_kept = (place + 1) * kept / group.size() > place * kept / group.size();
    }
  }
}

}  // namespace

size_t keep_most_used(std::span<Candidate> candidates, size_t limit, size_t minor_bytes, double fewest_uses) {
  std::vector<size_t> open;
  for (size_t index = 0; index < candidates.size(); ++index) {
    if (!candidates[index].is_kept && candidates[index].uses >= fewest_uses) open.push_back(index);
  }
  std::vector<size_t> order = open;
  // Multiples of the golden ratio mix the parts of a model, however few are taken.
  std::ranges::sort(order, {}, [&](size_t index) {
    const double mixed = static_cast<double>(index) * std::numbers::phi;
    return std::tuple(candidates[index].bytes > minor_bytes, -candidates[index].uses, mixed - std::floor(mixed));
  });
  for (const size_t index : order) {
    Candidate& candidate = candidates[index];
    candidate.is_kept = candidate.bytes <= limit;
    if (candidate.is_kept) limit -= candidate.bytes;
  }
  spread_evenly(candidates, open);
  return limit;
}

}  // namespace ferry::core
