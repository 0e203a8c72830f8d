#include "core/transfer/upload.h"

#include <c10/core/StreamGuard.h>

#include "core/device/lead.h"
#include "core/device/queued_copies.h"
#include "core/device/record_stream.h"
#include "core/device/timing.h"
#include "core/memory/host_copy.h"
#include "core/memory/staged_upload.h"
#include "core/runtime/profiler_scope.h"
#include "core/transfer/coalesce.h"

namespace ferry::core {
namespace {

// A copy of this size takes about as long as the driver calls that would move it to another stream.
constexpr size_t kCallersStreamBytes = size_t{256} << 10;

// The link is idle while the first chunk is staged, so an upload that is needed at once is cut into several. A deferred
// one has time, and saves the fixed cost of the further copies.
constexpr size_t kFewestChunks = 4;
constexpr size_t kSmallestChunk = size_t{1} << 20;

[[gnu::flatten]] void fill(const Group& group, const Lease& lease, const Results& results) {
  std::byte* staging = lease.data();
  c10::SmallVector<HostCopy, 4> verbatim;
  verbatim.reserve(group.items.size());
  for (const Item& item : group.items) {
    const at::Tensor& source = *item.source;
    results.current_leaf = item.leaf;
    if (item.wire == source.scalar_type() && source.is_non_overlapping_and_dense()) {
      verbatim.emplace_back(staging + item.offset, source.const_data_ptr(), item.bytes);
    } else {
      pack_on_host(staging + item.offset, item.wire, source, 0, source.numel());
    }
  }
  copy_on_host({verbatim.data(), verbatim.size()}, lease.warmth());
}

// Note [Queued copies of pinned memory]
[[gnu::flatten]] bool must_follow_queued_work(const Lane& lane, const SourcePlan& source_plan, const Options& options) {
  if (options.pinned == PinnedRead::AfterQueuedWork) return source_plan.has_pinned;
  if (options.pinned == PinnedRead::InStreamOrder || options.private_sources)
    return false;  // none is pinned, or at risk
  size_t count = source_plan.large.size() + source_plan.pinned_direct.size();
  for (const Group& group : source_plan.groups) count += group.items.size();
  QueuedDownloads downloads(lane, count);
  const auto any_awaits = [&downloads](const auto& items) {
    return std::ranges::any_of(items, [&downloads](const Item& item) { return downloads.may_write(*item.source); });
  };
  return any_awaits(source_plan.pinned_direct) || any_awaits(source_plan.large) ||
         std::ranges::any_of(source_plan.groups, any_awaits, &Group::items);
}

}  // namespace

Upload::Upload(Lane& lane, const SourcePlan& source_plan, const Options& options, const Results& results)
    : lane_(lane), source_plan_(source_plan), packed_(options.packed) {
  const ProfilerScope scope("ferry::upload");
  const LaneGuard guard(lane);
  if (must_follow_queued_work(lane, source_plan_, options)) wait_for_queued_work(lane);
  make_empty(lane, source_plan_.empty, results);
  if (source_plan_.groups.empty() && source_plan_.large.empty() && source_plan_.pinned_direct.empty()) return;
  if (options.side_stream || options.deferred || !try_callers_stream(results)) use_upload_stream(options, results);
}

bool Upload::try_callers_stream(const Results& results) {
  if (source_plan_.groups.size() != 1 || !source_plan_.large.empty() || !source_plan_.pinned_direct.empty())
    return false;
  const Group& group = source_plan_.groups[0];
  if (group.bytes > kCallersStreamBytes) return false;
  std::optional<Lease> lease = Lease::try_take(Direction::Up, lane_, lane_.current_stream(), group.bytes);
  // With an event of its own, a group of one or two would make more driver calls than a plain loop does.
  if (lease) send_group(group, std::move(*lease), /*share_event=*/group.items.size() <= 2, results);
  return lease.has_value();
}

void Upload::use_upload_stream(const Options& options, const Results& results) {
  if (!options.reads_ahead) {
    limit_lead(lane_);
    lead_limited_on_ = lane_.current_stream();
  }
  size_t staged_bytes = 0;
  for (const Item& item : source_plan_.large) staged_bytes += item.bytes;
  bytes_ = staged_bytes;
  for (const Item& item : source_plan_.pinned_direct) bytes_ += item.bytes;
  for (const Group& group : source_plan_.groups) bytes_ += group.bytes;

  const size_t chunk_bytes =
      options.deferred ? SIZE_MAX : std::max(align_up(staged_bytes / kFewestChunks), kSmallestChunk);

  const c10::Stream stream = lane_.upload_stream;
  const c10::StreamGuard guard(stream);  // Note [Whose pool]

  // Pinned sources go first, so that the link carries them while the host stages the rest.
  Event pinned_read;
  size_t buffered = 0;
  try {
    for (const Item& item : source_plan_.pinned_direct) {
      queue_copy(make_result(item, results), place_of(*item.source, lane_), item.bytes);
      pinned_read.record(lane_, stream);
    }
    for (const Group& group : source_plan_.groups) {
      results.current_leaf = group.items[0].leaf;
      send_group(group, Lease::take(Direction::Up, lane_, stream, group.bytes), /*share_event=*/false, results);
      // Scattering in `land` spares each result an event when it is freed, but keeps its bytes twice until then.
      buffered += group.bytes;
      if (!packed_ && buffered > staging_bytes_per_direction())
        scatter(lane_, group, std::exchange(buffers_.back(), {}), results);
    }
    for (const Item& item : source_plan_.large) {
      send_staged(lane_, stream, *item.source, item.wire, make_result(item, results), chunk_bytes);
    }
  } catch (...) {
    pinned_read.synchronize();
    throw;
  }
  arrived_.record(lane_, stream);
  pinned_read.synchronize();
}

void Upload::send_group(const Group& group, Lease lease, bool share_event, const Results& results) {
  fill(group, lease, results);
  results.current_leaf = group.items[0].leaf;
  const c10::Storage& buffer = buffers_.emplace_back(allocate_device(lane_, group.bytes));
  lease.send({buffer, lane_.keys}, group.bytes, share_event);
  slice(lane_, group, buffer, results);
}

Place Upload::make_result(const Item& item, const Results& results) const {
  at::Tensor& result = results.of(item);
  result = shaped_like(*item.source, item.wire, allocate_device(lane_, item.bytes), lane_.keys);
  return {result.storage(), lane_.keys};
}

void Upload::land(const Results& results) {
  const bool is_on_callers_stream = !arrived_.was_recorded();
  const bool needs_scatter = !packed_ && !buffers_.empty() && source_plan_.groups[0].items.size() > 1;
  if (is_on_callers_stream && !needs_scatter) return;
  const LaneGuard guard(lane_);
  const c10::Stream stream = lane_.current_stream();
  if (bytes_ > 0 && stream != lead_limited_on_) limit_lead(lane_);
  block_for_upload(lane_, arrived_, stream);
  for (size_t index = 0; index < buffers_.size(); ++index) {
    const Group& group = source_plan_.groups[index];
    if (!buffers_[index]) {
      for (const Item& item : group.items) record_stream(lane_, results.of(item).storage(), stream);
      continue;
    }
    if (!is_on_callers_stream) record_stream(lane_, buffers_[index], stream);
    if (!packed_) scatter(lane_, group, buffers_[index], results);
    buffers_[index] = {};
  }
  for (const auto* items : {&source_plan_.pinned_direct, &source_plan_.large}) {
    for (const Item& item : *items) {
      at::Tensor& result = results.of(item);
      record_stream(lane_, result.storage(), stream);
      if (item.dtype != item.wire) result = result.to(item.dtype);
    }
  }
  if (bytes_ > 0) extend_lead(lane_, bytes_);
}

}  // namespace ferry::core
