#include "sim/checker/slow_patterns.h"

namespace ferry::sim {
namespace {

// Below this size a copy's fixed cost exceeds its time on the bus.
constexpr size_t kSmallCopyBytes = size_t{64} << 10U;
constexpr size_t kShortestRun = 8;

}  // namespace

void SlowPatterns::note(const Operation& operation, Site site) {
  note_use(operation.stream->device);
  note_use(operation.receiver);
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

void SlowPatterns::note_context(c10::DeviceIndex device, Site site) {
  unused_contexts_[device] = site;
  context_changes_.push_back({SlowKind::kUnusedContext, site, 1, 0, device});
}

// The first use cancels the context's tally, which may have been taken already.
void SlowPatterns::note_use(c10::DeviceIndex device) {
  const auto context = unused_contexts_.extract(device);
  if (context) context_changes_.push_back({SlowKind::kUnusedContext, context.mapped(), -1, 0, device});
}

void SlowPatterns::tally(SlowKind kind, Site site, size_t bytes) {
  Slow& slow = tallies_.try_emplace({kind, site}, Slow{kind, site, 0, 0, -1}).first->second;
  ++slow.count;
  slow.bytes += static_cast<int64_t>(bytes);
}

std::vector<Slow> SlowPatterns::take() {
  std::vector<Slow> found = std::exchange(context_changes_, {});
  found.reserve(found.size() + tallies_.size());
  for (const auto& [key, slow] : tallies_) found.push_back(slow);
  tallies_.clear();
  runs_.clear();
  return found;
}

}  // namespace ferry::sim
