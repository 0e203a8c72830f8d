#pragma once

#include <map>
#include <memory>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "sim/checker/host/page_guard.h"
#include "sim/checker/region.h"
#include "sim/checker/watch.h"
#include "sim/model/machine.h"

namespace ferry::sim {

enum class Verdict {
  kHarmless,
  kRaced,             // The race is reported, and its protection is lifted.
  kRacedWithoutSite,  // The thread has no Python frames, so the protection stays.
};

// Finds races: two unordered accesses to the same bytes, at least one of them a write.
//
// Each block has a history, which holds the streams' accesses that the host has not seen finish. A new access by a
// stream races with the entries that the stream's vector clock does not cover. An access by the host races with any
// entry. The checker sees the host's accesses because a pinned block's pages are protected while it has a history.
class Checker {
 public:
  Checker(Machine& machine, FindSite find_site) : machine_(machine), find_site_(find_site) {}

  void check(const Operation& operation, const Accessor& accessor);
  // Reports the copies that the host's access races with, and stops protecting their pages.
  Verdict check_host(const MemoryBlock& block, ByteAccess access);
  // Drops the accesses in `finished`, of one block or of all pinned ones.
  void forget(const MemoryBlock& block, const VectorClock& finished);
  void forget_pinned(const VectorClock& finished);
  void forget_block(const MemoryBlock& block);

  // Null if the block has no protected page.
  PageGuard* guard(const MemoryBlock& block);
  std::vector<Race> take_races();

 private:
  struct Access {
    Region region;
    at::DimVector shape;
    c10::ScalarType dtype;
    Accessor accessor;
    Point point;
    uint64_t generation;
    bool on_other_stream;
  };
  using History = std::vector<Access>;

  // A wait before a race's second access would have covered all that the first stream had queued by then. Further races
  // with that work therefore have the same cause.
  struct MissingWait {
    uint64_t last_tick = 0;
    int64_t cause = 0;
  };

  template <typename Predicate>
  void drop_if(const MemoryBlock& block, History& history, const Predicate& predicate);
  void report(RaceKind kind, const Access& first, const Accessor& second, const Stream* second_stream);

  Machine& machine_;
  FindSite find_site_;
  std::unordered_map<const MemoryBlock*, History> histories_;
  std::unordered_map<const MemoryBlock*, PageGuard> guards_;
  std::vector<Race> races_;
  std::map<std::tuple<RaceKind, Site, Site>, size_t> race_index_;
  // By the first access's slot and the second's stream, which is null for the host.
  std::map<std::tuple<RaceKind, size_t, const Stream*>, MissingWait> missing_waits_;
  int64_t causes_ = 0;
};

// The running checker, or null.
Checker* active_checker(Machine& machine);

}  // namespace ferry::sim
