#include "core/weights/row_sender.h"

#include <algorithm>
#include <numeric>

namespace ferry::core {
namespace {

// Consecutive rows that go to consecutive places.
struct Run {
  size_t from;
  size_t to;
  size_t count;
};

void add_to(std::vector<Run>& runs, size_t from, size_t to) {
  if (!runs.empty() && runs.back().from + runs.back().count == from && runs.back().to + runs.back().count == to) {
    ++runs.back().count;
  } else {
    runs.push_back({from, to, 1});
  }
}

ExpertCache::Expert expert_at(size_t unit, size_t row) { return (uint64_t{unit} << 32U) | row; }

}  // namespace

RowSender::RowSender(Lane& lane, const WeightStore& store, std::span<const size_t> capacities, Arena memory)
    : lane_(lane), store_(store), memory_(std::move(memory)) {
  size_t bytes = 0;
  caches_ = lay_out(store, capacities, bytes);
}

size_t RowSender::bytes_for(const WeightStore& store, std::span<const size_t> capacities) {
  size_t bytes = 0;
  lay_out(store, capacities, bytes);
  return bytes;
}

std::vector<RowSender::Cache> RowSender::lay_out(const WeightStore& store, std::span<const size_t> capacities,
                                                 size_t& bytes) {
  std::vector<Cache> caches;
  for (const size_t capacity : capacities) caches.push_back({ExpertCache(capacity), {}});
  for (size_t unit = 0; unit < store.unit_count(); ++unit) {
    if (store.unit(unit).access != Access::Experts) continue;
    Cache& cache = caches.at(store.unit(unit).cache);
    if (!cache.columns.empty()) continue;
    for (const WeightStore::Weight& weight : store.weights_of(unit)) {
      cache.columns.push_back({bytes, store.row_bytes(weight)});
      bytes += align_up(cache.entries.capacity() * store.row_bytes(weight));
    }
  }
  return caches;
}

// Null also if the unit's weights have other sizes than the cache was made for, as after a change of dtype.
RowSender::Cache* RowSender::cache_of(size_t unit) {
  if (store_.unit(unit).access != Access::Experts) return nullptr;
  Cache& cache = caches_[store_.unit(unit).cache];
  const auto row_bytes = [this](const WeightStore::Weight& weight) { return store_.row_bytes(weight); };
  return std::ranges::equal(store_.weights_of(unit), cache.columns, {}, row_bytes, &Column::row_bytes) ? &cache
                                                                                                       : nullptr;
}

void RowSender::send(size_t unit, const RowSelection& selection, uint64_t revision, const Place& to,
                     bool through_staging, const std::atomic<bool>& cancelled, LoadCounts& counts) {
  Cache* cache = cache_of(unit);
  Rows rows = selection.rows.value_or(Rows(store_.unit(unit).rows));
  if (!selection.rows) std::iota(rows.begin(), rows.end(), 0);

  std::vector<Run> hits;
  std::vector<Run> misses;
  std::vector<ExpertCache::Expert> experts;
  size_t missed = 0;
  for (size_t index = 0; index < rows.size(); ++index) {
    if (cache != nullptr) experts.push_back(expert_at(unit, rows[index]));
    const std::optional<size_t> entry = cache != nullptr ? cache->entries.find(experts.back(), revision) : std::nullopt;
    add_to(entry ? hits : misses, entry.value_or(rows[index]), selection.is_piece ? index : rows[index]);
    missed += entry ? 0 : 1;
  }

  const std::span<const WeightStore::Weight> weights = store_.weights_of(unit);
  std::vector<size_t> starts;  // of each weight in the slot
  std::vector<WeightPart> parts;
  size_t end = 0;
  for (const WeightStore::Weight& weight : weights) {
    const size_t bytes = store_.row_bytes(weight);
    starts.push_back(selection.is_piece ? std::exchange(end, end + align_up(rows.size() * bytes)) : weight.offset);
    for (const Run& run : misses) {
      parts.push_back({weight.index, run.from * bytes, run.count * bytes, starts.back() + run.to * bytes});
    }
    counts.bytes += missed * bytes;
  }
  if (missed == store_.unit(unit).rows) {
    store_.send(unit, to, through_staging, cancelled);
  } else {
    store_.send_parts(parts, to, through_staging, cancelled);
  }
  if (cache == nullptr || cancelled) return;

  // A run goes from entries of the cache to places in the slot.
  const auto copy = [&](const std::vector<Run>& runs, bool into_cache) {
    for (size_t column = 0; column < weights.size(); ++column) {
      const auto [start, bytes] = cache->columns[column];
      for (const Run& run : runs) {
        const Place in_cache{*memory_, lane_.keys, start + run.from * bytes};
        const Place in_slot = to + starts[column] + run.to * bytes;
        queue_copy_on_device(into_cache ? in_cache : in_slot, into_cache ? in_slot : in_cache, run.count * bytes);
      }
    }
  };
  copy(hits, /*into_cache=*/false);

  // A call that takes all experts says nothing of their rank, so it fills only empty entries.
  if (selection.rows) {
    cache->entries.count(experts);
    counts.hits += rows.size() - missed;
    counts.misses += missed;
  }
  std::vector<Run> admitted;
  std::vector<std::pair<size_t, ExpertCache::Expert>> entered;
  for (const Run& run : misses) {
    for (size_t step = 0; step < run.count; ++step) {
      const ExpertCache::Expert expert = expert_at(unit, run.from + step);
      const std::optional<size_t> entry = cache->entries.make_room(expert, /*may_displace=*/selection.rows.has_value());
      if (!entry) continue;
      add_to(admitted, *entry, run.to + step);
      entered.emplace_back(*entry, expert);
    }
  }
  copy(admitted, /*into_cache=*/true);
  for (const auto& [entry, expert] : entered) cache->entries.enter(entry, expert, revision);
}

}  // namespace ferry::core
