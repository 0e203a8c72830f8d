#include "core/transfer/download.h"

#include <c10/core/StreamGuard.h>

#include "core/memory/staged_download.h"
#include "core/runtime/profiler_scope.h"
#include "core/runtime/worker.h"
#include "core/transfer/coalesce.h"

namespace ferry::core {
namespace {

size_t result_bytes(const Item& item) { return item.source->numel() * c10::elementSize(item.dtype); }

// Makes the results of a download, and the ranges of device memory that fill them, on the current stream.
class RangeMaker {
 public:
  // With `snapshot`, the ranges are copies, so the sources may change while they are downloaded.
  RangeMaker(const Lane& lane, const Options& options, bool snapshot, const Results& results)
      : lane_(lane), options_(options), snapshot_(snapshot), results_(results) {}

  // Passes `take` each range as soon as its contents are queued.
  void for_each(const SourcePlan& source_plan, c10::function_ref<void(DeviceRange)> take) const {
    for (const Item& item : source_plan.empty) make_targets({&item, 1});
    for (const Group& group : source_plan.groups) {
      const std::span items(group.items.data(), group.items.size());
      results_.current_leaf = items[0].leaf;
      c10::Storage buffer;
      try {
        if (items.size() > 1) buffer = gather(lane_, group);
      } catch (const std::exception& error) {
        if (snapshot_ || !is_out_of_memory(error))
          throw;  // otherwise one by one: a download is how a full device gets room
      }
      if (buffer) {
        take({std::move(buffer), 0, group.bytes, make_targets(items)});
      } else {
        for (const Item& item : items) take(range_of(item));
      }
    }
    for (const Item& item : source_plan.large) take(range_of(item));
  }

 private:
  c10::Storage allocate(size_t bytes, bool aligned) const {
    return options_.pin_results ? allocate_pinned(lane_, bytes) : allocate_host(bytes, aligned);
  }

  std::vector<HostTarget> make_targets(std::span<const Item> items) const {
    c10::Storage buffer;
    size_t offset = 0;
    if (options_.packed) {
      size_t end = 0;
      for (const Item& item : items) end = results_.of(item).defined() ? end : align_up(end) + result_bytes(item);
      buffer = allocate(end, /*aligned=*/true);
    }
    std::vector<HostTarget> targets;
    targets.reserve(items.size());
    for (const Item& item : items) {
      at::Tensor& result = results_.of(item);
      if (!result.defined()) {
        result = shaped_like(*item.source, item.dtype,
                             buffer ? buffer : allocate(result_bytes(item), /*aligned=*/false), kHostKeys, offset);
        if (buffer) offset += align_up(result_bytes(item));
      }
      targets.push_back({result, item.offset, item.bytes, item.wire, item.leaf});
    }
    return targets;
  }

  DeviceRange range_of(Item item) const {
    item.offset = 0;
    const at::Tensor& existing = results_.of(item);
    const bool is_pinned = existing.defined() ? lane_.is_pinned(existing.storage().data()) : options_.pin_results;
    const auto range_over = [&](const at::Tensor& dense) {
      return DeviceRange{dense.storage(), place_of(dense, lane_).offset, item.bytes, make_targets({&item, 1}),
                         is_pinned && item.wire == item.dtype};
    };
    const at::Tensor& source = *item.source;
    try {
      if (item.wire != source.scalar_type()) return range_over(source.to(item.wire));
    } catch (const std::exception& error) {
      if (snapshot_ || !is_out_of_memory(error)) throw;
      item.wire = source.scalar_type();  // the host casts it instead
      item.bytes = source.nbytes();
    }
    return range_over(snapshot_ || !source.is_non_overlapping_and_dense() ? source.clone() : source);
  }

  const Lane& lane_;
  const Options& options_;
  const bool snapshot_;
  const Results& results_;
};

// Sinks' snapshots may take this share of a device's free memory together, so that the next step still fits.
constexpr size_t kFreeBytesPerSnapshotByte = 16;
constexpr size_t kSnapshotBytesAlwaysAllowed = size_t{1} << 20;  // which spares a logged loss the driver's call
constexpr size_t kAssumedFreeBytes = size_t{1} << 30;

class Snapshot {
 public:
  explicit Snapshot(Lane& lane) : lane_(lane) {}
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;
  ~Snapshot() { release(); }

  // Counts the snapshot among those of sinks. False if they are over their bound with it.
  bool reserve(const SourcePlan& source_plan) {
    for (const Group& group : source_plan.groups) reserved_ += group.bytes;
    for (const Item& item : source_plan.large) reserved_ += item.bytes;
    const size_t total = lane_.sink_snapshot_bytes += reserved_;
    return total <= kSnapshotBytesAlwaysAllowed ||
           total <= lane_.free_memory().value_or(kAssumedFreeBytes) / kFreeBytesPerSnapshotByte;
  }

  void release() {
    ranges.clear();
    lane_.sink_snapshot_bytes -= std::exchange(reserved_, 0);
  }

  std::vector<DeviceRange> ranges;
  Event taken;

 private:
  Lane& lane_;
  size_t reserved_ = 0;
};

// The worker waits for the snapshot on the host. Were the download stream to wait instead, staging would be held, and
// later downloads held up, for as long as the compute runs. The snapshot belongs to the pool of the stream that took
// it, which is safe because StagedDownload lets go of a range only after its copies have ended.
void download_snapshot(Lane& lane, Snapshot& snapshot, size_t& current_leaf) {
  const ProfilerScope scope("ferry::download");
  const c10::StreamGuard guard(lane.download_stream);
  snapshot.taken.synchronize();
  StagedDownload staged(lane, lane.download_stream, current_leaf);
  for (DeviceRange& range : snapshot.ranges) staged.add(std::move(range));
  staged.finish();
}

}  // namespace

void download(Lane& lane, const SourcePlan& source_plan, const Options& options, const Results& results) {
  const ProfilerScope scope("ferry::download");
  const LaneGuard guard(lane);
  StagedDownload staged(lane, lane.current_stream(), results.current_leaf);
  RangeMaker(lane, options, /*snapshot=*/false, results).for_each(source_plan, [&](DeviceRange range) {
    staged.add(std::move(range));
  });
  staged.finish();
}

std::shared_ptr<AsyncDownload> AsyncDownload::start(Lane& lane, const SourcePlan& source_plan, const Options& options,
                                                    const Results& results) {
  const ProfilerScope scope("ferry::snapshot");
  const LaneGuard guard(lane);
  auto snapshot = std::make_shared<Snapshot>(lane);
  if (options.bounded_snapshot && !snapshot->reserve(source_plan)) return nullptr;
  try {
    RangeMaker(lane, options, /*snapshot=*/true, results).for_each(source_plan, [&](DeviceRange range) {
      snapshot->ranges.push_back(std::move(range));
    });
  } catch (const std::exception& error) {
    if (!is_out_of_memory(error)) throw;
    return nullptr;
  }
  snapshot->taken.record(lane, lane.current_stream());

  auto download = std::make_shared<AsyncDownload>();
  lane.worker->submit([&lane, snapshot = std::move(snapshot), wanted = std::weak_ptr(download)] {
    if (wanted.expired()) return;
    Outcome outcome;
    try {
      download_snapshot(lane, *snapshot, outcome.leaf);
    } catch (...) {
      outcome.error = std::current_exception();
    }
    snapshot->release();
    if (const auto waiter = wanted.lock()) waiter->promise_.set_value(std::move(outcome));
  });
  return download;
}

void AsyncDownload::check(size_t& current_leaf) const {
  const Outcome& outcome = outcome_.get();
  if (!outcome.error) return;
  current_leaf = outcome.leaf;
  std::rethrow_exception(outcome.error);
}

}  // namespace ferry::core
