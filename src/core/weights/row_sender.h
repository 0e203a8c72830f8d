#pragma once

#include "core/weights/expert_cache.h"
#include "core/weights/store.h"

namespace ferry::core {

// Which rows of a unit a load brings, and how they lie in its slot.
struct RowSelection {
  std::optional<Rows> rows{};  // all, if there are none
  bool is_piece = false;       // they lie end to end. Otherwise each lies where it does in the whole weight.
};

// What the loads of a model have done. Any thread may read it.
struct LoadCounts {
  std::atomic<size_t> bytes{0};  // that have crossed the link
  std::atomic<size_t> hits{0};   // experts that a call was routed to, and that were on the device
  std::atomic<size_t> misses{0};
};

// Brings rows of units into slots, from the caches of experts where it can: Note [The cache needs no events].
// One thread at a time uses it, with the weight stream current.
class RowSender {
 public:
  // `memory` has `bytes_for(store, capacities)` bytes, from the weight stream's pool.
  RowSender(Lane& lane, const WeightStore& store, std::span<const size_t> capacities, Arena memory);
  static size_t bytes_for(const WeightStore& store, std::span<const size_t> capacities);

  // As WeightStore's. A cached expert serves only loads of the `revision` that brought it.
  void send(size_t unit, const RowSelection& selection, uint64_t revision, const Place& to, bool through_staging,
            const std::atomic<bool>& cancelled, LoadCounts& counts);

 private:
  // An expert's first weight lies at its entry in the first column, and so on. Neighbours can then share a copy.
  struct Column {
    size_t start;
    size_t row_bytes;
  };
  struct Cache {
    ExpertCache entries;
    std::vector<Column> columns;
  };

  static std::vector<Cache> lay_out(const WeightStore& store, std::span<const size_t> capacities, size_t& bytes);
  Cache* cache_of(size_t unit);

  Lane& lane_;
  const WeightStore& store_;
  const Arena memory_;
  std::vector<Cache> caches_;
};

}  // namespace ferry::core
