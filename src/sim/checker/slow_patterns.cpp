#include "sim/checker/slow_patterns.h"

namespace ferry::sim {
namespace {

// Below this size a copy's fixed cost exceeds its time on the bus.
constexpr size_t kSmallCopyBytes = size_t{64} << 10U;
constexpr size_t kShortestRun = 8;

}  // namespace

void SlowPatterns::note(const Operation& operation, Site site) {
  unused_contexts_.erase(operation.stream->device);
  if (operation.receiver != nullptr) unused_contexts_.erase(operation.receiver->device);
  if (operation.name == "aten::copy_") return;  // A cast belongs to the copy beside it.
  if (operation.blocking) tally(SlowKind::kBlockingCopy, site, operation.bytes);
  if (operation.pageable) tally(SlowKind::kPageableCopy, site, operation.bytes);

  const bool small = operation.kind != Kind::kKernel && operation.bytes < kSmallCopyBytes;
  Run& run = runs_[this_thread().number];
  if (!small || run.kind != operation.kind) run = {operation.kind, 0, {}};
  if (!small) return;
  run.untallied.emplace_back(site, operation.bytes);
  if (++run.length < kShortestRun) return;
  for (const auto& [where, bytes] : run.untallied) tally(SlowKind::kSmallCopies, where, bytes);
  run.untallied.clear();
}

void SlowPatterns::tally(SlowKind kind, Site site, size_t bytes) {
  Slow& slow = tallies_.try_emplace({kind, site}, Slow{kind, site, 0, 0, -1}).first->second;
  ++slow.count;
  slow.bytes += static_cast<int64_t>(bytes);
}

std::vector<Slow> SlowPatterns::take() {
  std::vector<Slow> found;
  found.reserve(tallies_.size() + unused_contexts_.size());
  for (const auto& [key, slow] : tallies_) found.push_back(slow);
  for (const auto& [device, site] : unused_contexts_) found.push_back({SlowKind::kUnusedContext, site, 1, 0, device});
  *this = {};
  return found;
}

}  // namespace ferry::sim
