#include "core/transfer/download.h"

#include <c10/core/StreamGuard.h>

#include "core/memory/staged_download.h"
#include "core/runtime/profiler_scope.h"
#include "core/runtime/worker.h"
#include "core/transfer/coalesce.h"

namespace ferry::core {
namespace {

HostTarget make_result(const Item& item, c10::Storage memory, size_t offset, const Results& results) {
  at::Tensor& result = results.of(item);
  result = shaped_like(*item.source, item.dtype, std::move(memory), kHostKeys, offset);
  return {result, item.offset, item.bytes, item.wire, item.leaf};
}

size_t result_bytes(const Item& item) { return item.source->numel() * c10::elementSize(item.dtype); }

std::vector<HostTarget> make_results(std::span<const Item> items, bool packed, const Results& results) {
  std::vector<HostTarget> targets;
  targets.reserve(items.size());
  results.current_leaf = items[0].leaf;
  if (packed) {
    size_t end = 0;
    for (const Item& item : items) end = align_up(end) + result_bytes(item);
    const c10::Storage buffer = allocate_host(end, /*aligned=*/true);
    size_t offset = 0;
    for (const Item& item : items) {
      targets.push_back(make_result(item, buffer, offset, results));
      offset += align_up(result_bytes(item));
    }
  } else {
    for (const Item& item : items) {
      results.current_leaf = item.leaf;
      targets.push_back(make_result(item, allocate_host(result_bytes(item), /*aligned=*/false), 0, results));
    }
  }
  return targets;
}

DeviceRange single_range(const Lane& lane, Item item, bool packed, bool snapshot, const Results& results) {
  item.offset = 0;
  results.current_leaf = item.leaf;
  const auto range_of = [&](const at::Tensor& dense) {
    return DeviceRange{dense.storage(), place_of(dense, lane).offset, item.bytes,
                       make_results({&item, 1}, packed, results)};
  };
  const at::Tensor& source = *item.source;
  try {
    if (item.wire != source.scalar_type()) return range_of(source.to(item.wire));
  } catch (const c10::OutOfMemoryError&) {
    if (snapshot) throw;
    item.wire = source.scalar_type();  // the host casts it instead
    item.bytes = source.nbytes();
  }
  if (snapshot || !source.is_non_overlapping_and_dense()) return range_of(source.clone());
  return range_of(source);
}

// Passes `take` each range of device memory to download, as soon as its contents are queued on the current stream.
void for_each_range(const Lane& lane, const SourcePlan& source_plan, bool packed, bool snapshot, const Results& results,
                    c10::function_ref<void(DeviceRange)> take) {
  for (const Item& item : source_plan.empty) make_result(item, allocate_host(0, /*aligned=*/false), 0, results);
  for (const Group& group : source_plan.groups) {
    const std::span items(group.items.data(), group.items.size());
    results.current_leaf = items[0].leaf;
    c10::Storage buffer;
    try {
      if (items.size() > 1) buffer = gather(lane, group);
    } catch (const c10::OutOfMemoryError&) {
      if (snapshot) throw;  // otherwise one by one: a download is how a full device gets room
    }
    if (buffer) {
      take({std::move(buffer), 0, group.bytes, make_results(items, packed, results)});
    } else {
      for (const Item& item : items) take(single_range(lane, item, packed, snapshot, results));
    }
  }
  for (const Item& item : source_plan.large) take(single_range(lane, item, packed, snapshot, results));
}

struct Snapshot {
  std::vector<DeviceRange> ranges;
  Event taken;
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

void download(Lane& lane, const SourcePlan& source_plan, bool packed, const Results& results) {
  const ProfilerScope scope("ferry::download");
  const LaneGuard guard(lane);
  StagedDownload staged(lane, lane.current_stream(), results.current_leaf);
  for_each_range(lane, source_plan, packed, /*snapshot=*/false, results,
                 [&](DeviceRange range) { staged.add(std::move(range)); });
  staged.finish();
}

std::shared_ptr<AsyncDownload> AsyncDownload::start(Lane& lane, const SourcePlan& source_plan, bool packed,
                                                    const Results& results) {
  const ProfilerScope scope("ferry::snapshot");
  const LaneGuard guard(lane);
  auto snapshot = std::make_shared<Snapshot>();
  try {
    for_each_range(lane, source_plan, packed, /*snapshot=*/true, results,
                   [&](DeviceRange range) { snapshot->ranges.push_back(std::move(range)); });
  } catch (const c10::OutOfMemoryError&) {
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
    snapshot->ranges.clear();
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
