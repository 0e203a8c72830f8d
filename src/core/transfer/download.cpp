#include "core/transfer/download.h"

#include <c10/core/StreamGuard.h>

#include "core/memory/staged_download.h"
#include "core/runtime/profiler_scope.h"
#include "core/runtime/worker.h"
#include "core/transfer/coalesce.h"

namespace ferry::core {
namespace {

Delivery make_result(const Item& item, c10::Storage memory, size_t offset, const Manifest& manifest) {
  at::Tensor& result = manifest.result_of(item);
  result = shaped_like(*item.source, item.dtype, std::move(memory), kHostKeys, offset);
  return {result, item.offset, item.bytes, item.wire, item.leaf};
}

size_t result_bytes(const Item& item) { return item.source->numel() * c10::elementSize(item.dtype); }

std::vector<Delivery> make_results(std::span<const Item> items, bool packed, const Manifest& manifest) {
  std::vector<Delivery> deliveries;
  deliveries.reserve(items.size());
  manifest.culprit = items[0].leaf;
  if (packed) {
    size_t end = 0;
    for (const Item& item : items) end = align_up(end) + result_bytes(item);
    const c10::Storage buffer = allocate_host(end, /*aligned=*/true);
    size_t offset = 0;
    for (const Item& item : items) {
      deliveries.push_back(make_result(item, buffer, offset, manifest));
      offset += align_up(result_bytes(item));
    }
  } else {
    for (const Item& item : items) {
      manifest.culprit = item.leaf;
      deliveries.push_back(make_result(item, allocate_host(result_bytes(item), /*aligned=*/false), 0, manifest));
    }
  }
  return deliveries;
}

Parcel single_parcel(const Lane& lane, Item item, bool packed, bool snapshot, const Manifest& manifest) {
  item.offset = 0;
  manifest.culprit = item.leaf;
  const auto parcel_of = [&](const at::Tensor& dense) {
    return Parcel{dense.storage(), place_of(dense, lane).offset, item.bytes,
                  make_results({&item, 1}, packed, manifest)};
  };
  const at::Tensor& source = *item.source;
  try {
    if (item.wire != source.scalar_type()) return parcel_of(source.to(item.wire));
  } catch (const c10::OutOfMemoryError&) {
    if (snapshot) throw;
    item.wire = source.scalar_type();  // the host casts it instead
    item.bytes = source.nbytes();
  }
  if (snapshot || !source.is_non_overlapping_and_dense()) return parcel_of(source.clone());
  return parcel_of(source);
}

// Passes `take` each parcel of the crossing as soon as it is queued on the current stream.
void for_each_parcel(const Lane& lane, const Crossing& crossing, bool packed, bool snapshot, const Manifest& manifest,
                     c10::function_ref<void(Parcel)> take) {
  for (const Item& item : crossing.empty) make_result(item, allocate_host(0, /*aligned=*/false), 0, manifest);
  for (const Group& group : crossing.groups) {
    const std::span items(group.items.data(), group.items.size());
    manifest.culprit = items[0].leaf;
    c10::Storage buffer;
    try {
      if (items.size() > 1) buffer = gather(lane, group);
    } catch (const c10::OutOfMemoryError&) {
      if (snapshot) throw;  // otherwise one by one: a download is how a full device gets room
    }
    if (buffer) {
      take({std::move(buffer), 0, group.bytes, make_results(items, packed, manifest)});
    } else {
      for (const Item& item : items) take(single_parcel(lane, item, packed, snapshot, manifest));
    }
  }
  for (const Item& item : crossing.large) take(single_parcel(lane, item, packed, snapshot, manifest));
}

struct Snapshot {
  std::vector<Parcel> parcels;
  Marker taken;
};

// The worker waits for the snapshot on the host. Were the download stream to wait instead, staging would be held, and
// later downloads held up, for as long as the compute runs. The snapshot belongs to the pool of the stream that took
// it, which is safe because Drain lets go of a parcel only after its copies have ended.
void carry_out(Lane& lane, Snapshot& snapshot, size_t& culprit) {
  const Phase phase("ferry::download");
  const c10::StreamGuard guard(lane.download_stream);
  snapshot.taken.wait();
  Drain drain(lane, lane.download_stream, culprit);
  for (Parcel& parcel : snapshot.parcels) drain.add(std::move(parcel));
  drain.finish();
}

}  // namespace

void download(Lane& lane, const Crossing& crossing, bool packed, const Manifest& manifest) {
  const Phase phase("ferry::download");
  const LaneGuard guard(lane);
  Drain drain(lane, lane.current_stream(), manifest.culprit);
  for_each_parcel(lane, crossing, packed, /*snapshot=*/false, manifest,
                  [&](Parcel parcel) { drain.add(std::move(parcel)); });
  drain.finish();
}

std::shared_ptr<AsyncDownload> AsyncDownload::start(Lane& lane, const Crossing& crossing, bool packed,
                                                    const Manifest& manifest) {
  const Phase phase("ferry::snapshot");
  const LaneGuard guard(lane);
  auto snapshot = std::make_shared<Snapshot>();
  try {
    for_each_parcel(lane, crossing, packed, /*snapshot=*/true, manifest,
                    [&](Parcel parcel) { snapshot->parcels.push_back(std::move(parcel)); });
  } catch (const c10::OutOfMemoryError&) {
    return nullptr;
  }
  snapshot->taken.set(lane, lane.current_stream());

  auto download = std::make_shared<AsyncDownload>();
  lane.worker->submit([&lane, snapshot = std::move(snapshot), wanted = std::weak_ptr(download)] {
    if (wanted.expired()) return;
    std::exception_ptr error;
    size_t culprit = kNoLeaf;
    try {
      carry_out(lane, *snapshot, culprit);
    } catch (...) {
      error = std::current_exception();
    }
    snapshot->parcels.clear();
    if (const auto waiter = wanted.lock()) waiter->finish(std::move(error), culprit);
  });
  return download;
}

void AsyncDownload::finish(std::exception_ptr error, size_t culprit) {
  const std::scoped_lock lock(mutex_);
  error_ = std::move(error);
  culprit_ = culprit;
  done_ = true;
  ended_.notify_all();
}

bool AsyncDownload::wait_until(std::chrono::steady_clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  return ended_.wait_until(lock, deadline, [this] { return done_; });
}

void AsyncDownload::check(size_t& culprit) const {
  if (!error_) return;
  culprit = culprit_;
  std::rethrow_exception(error_);
}

}  // namespace ferry::core
