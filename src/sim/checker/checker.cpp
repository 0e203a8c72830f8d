#include "sim/checker/checker.h"

namespace ferry::sim {

template <typename Predicate>
void Checker::drop_if(const MemoryBlock& block, History& history, const Predicate& predicate) {
  PageGuard* pages = guard(block);
  std::erase_if(history, [&](const Access& access) {
    if (!predicate(access)) return false;
    if (pages != nullptr) pages->remove({access.region.extent(), access.accessor.writes});
    return true;
  });
}

void Checker::check(const Operation& operation, const Accessor& accessor) {
  const VectorClock& before = operation.stream->tail.clock;
  for (const Use& use : operation.uses) {
    const Region region(use);
    const auto block = region.extent().empty() ? nullptr : machine_.find(use.data);
    if (!block) continue;
    const Allocation allocation = block->allocation_at(use.data);
    Access access{region,
                  at::DimVector(use.sizes),
                  use.dtype,
                  accessor,
                  operation.point,
                  allocation.generation,
                  operation.stream != allocation.pool_stream};
    access.accessor.writes = use.writes;
    if (block->pinned()) guards_.try_emplace(block.get(), *block).first->second.add({region.extent(), use.writes});

    History& history = histories_[block.get()];
    drop_if(*block, history, [&](const Access& old) {
      if (machine_.known.covers(old.point)) return true;
      // An earlier access that this one contains can go: whatever would race with it races with this one too.
      if (before.covers(old.point)) return (use.writes || !old.accessor.writes) && region.contains(old.region);
      if (!(use.writes || old.accessor.writes) || !region.overlaps(old.region)) return false;
      const bool reused = old.generation != access.generation;
      // A race over reused memory is reported at the new owner's write, not at its reads.
      if (reused && !use.writes) return false;
      report(reused ? RaceKind::kEarlyReuse : RaceKind::kMissingWait, old, access.accessor, operation.stream);
      return true;  // One mistake, one report.
    });
    history.push_back(std::move(access));
  }
}

Verdict Checker::check_host(const MemoryBlock& block, ByteAccess access) {
  const auto history = histories_.find(&block);
  if (history == histories_.end()) return Verdict::kHarmless;
  Verdict verdict = Verdict::kHarmless;
  drop_if(block, history->second, [&](const Access& old) {
    if (!(access.writes || old.accessor.writes) || !overlap(access.range, old.region.extent())) return false;
    Accessor host;
    host.writes = access.writes;
    host.site = find_site_();
    report(access.writes ? RaceKind::kEarlyWrite : RaceKind::kEarlyRead, old, host, nullptr);
    // An OpenMP worker has no site. Keeping the entry lets the thread that started the parallel loop be caught too.
    verdict = host.site != 0 ? Verdict::kRaced : Verdict::kRacedWithoutSite;
    return verdict == Verdict::kRaced;
  });
  return verdict;
}

void Checker::forget(const MemoryBlock& block, const VectorClock& finished) {
  const auto history = histories_.find(&block);
  if (history == histories_.end()) return;
  drop_if(block, history->second, [&](const Access& access) { return finished.covers(access.point); });
}

void Checker::forget_pinned(const VectorClock& finished) {
  for (const auto& [block, pages] : guards_) forget(*block, finished);
  std::erase_if(guards_, [](const auto& entry) { return entry.second.idle(); });
}

void Checker::forget_block(const MemoryBlock& block) {
  histories_.erase(&block);
  guards_.erase(&block);
}

PageGuard* Checker::guard(const MemoryBlock& block) {
  const auto found = block.pinned() ? guards_.find(&block) : guards_.end();
  return found == guards_.end() ? nullptr : &found->second;
}

void Checker::report(RaceKind kind, const Access& first, const Accessor& second, const Stream* second_stream) {
  const auto [entry, is_new] = race_index_.try_emplace({kind, first.accessor.site, second.site}, races_.size());
  const size_t slot = first.point.slot;
  MissingWait& wait = missing_waits_[{kind, slot, second_stream}];
  if (first.point.tick > wait.last_tick) {
    wait = {machine_.streams[slot].tail.clock.tick(slot), is_new ? ++causes_ : races_[entry->second].cause};
  }
  if (is_new) {
    races_.push_back({kind, first.shape, first.dtype, first.accessor, second, first.on_other_stream, wait.cause});
  } else {
    ++races_[entry->second].count;
  }
}

std::vector<Race> Checker::take_races() {
  // Drop an OpenMP worker's report if a thread with a site raced with the same copy.
  std::erase_if(races_, [&](const Race& race) {
    if (race.second.site != 0 || !race.second.name.empty()) return false;
    const auto next = race_index_.upper_bound({race.kind, race.first.site, 0});
    return next != race_index_.end() && std::get<0>(next->first) == race.kind &&
           std::get<1>(next->first) == race.first.site;
  });
  race_index_.clear();
  missing_waits_.clear();
  return std::exchange(races_, {});
}

}  // namespace ferry::sim
