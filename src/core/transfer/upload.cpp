#include "core/transfer/upload.h"

#include <c10/core/StreamGuard.h>

#include "core/memory/host_copy.h"
#include "core/memory/staged_upload.h"
#include "core/runtime/profiler_scope.h"
#include "core/transfer/coalesce.h"

namespace ferry::core {
namespace {

// A copy of this size takes about as long as the driver calls that would move it to another stream.
constexpr size_t kCallersStreamBytes = size_t{256} << 10;

void fill(const Group& group, std::byte* staging, const Manifest& manifest) {
  c10::SmallVector<HostCopy, 4> verbatim;
  verbatim.reserve(group.items.size());
  for (const Item& item : group.items) {
    const at::Tensor& source = *item.source;
    manifest.culprit = item.leaf;
    if (item.wire == source.scalar_type() && source.is_non_overlapping_and_dense()) {
      verbatim.emplace_back(staging + item.offset, source.const_data_ptr(), item.bytes);
    } else {
      pack_on_host(staging + item.offset, item.wire, source, 0, source.numel());
    }
  }
  copy_on_host({verbatim.data(), verbatim.size()});
}

}  // namespace

Upload::Upload(Lane& lane, const Crossing& crossing, const Options& options, const Manifest& manifest)
    : lane_(lane), crossing_(crossing), packed_(options.packed) {
  const Phase phase("ferry::upload");
  const LaneGuard guard(lane);
  if (crossing_.has_pinned) wait_for_queued_work(lane);
  make_empty(lane, crossing_.empty, manifest);
  if (crossing_.groups.empty() && crossing_.large.empty() && crossing_.in_place.empty()) return;
  if (options.side_stream || options.deferred || !try_callers_stream(manifest)) use_upload_stream(manifest);
}

bool Upload::try_callers_stream(const Manifest& manifest) {
  if (crossing_.groups.size() != 1 || !crossing_.large.empty() || !crossing_.in_place.empty()) return false;
  const Group& group = crossing_.groups[0];
  if (group.bytes > kCallersStreamBytes) return false;
  std::optional<Lease> lease = Lease::try_take(Direction::Up, lane_, lane_.current_stream(), group.bytes);
  if (lease) send_group(group, std::move(*lease), manifest);
  return lease.has_value();
}

void Upload::use_upload_stream(const Manifest& manifest) {
  const c10::Stream stream = lane_.upload_stream;
  const c10::StreamGuard guard(stream);  // Note [Whose pool]

  // Pinned sources go first, so that the link carries them while the host stages the rest.
  Marker pinned_read;
  size_t buffered = 0;
  try {
    for (const Item& item : crossing_.in_place) {
      queue_copy(make_result(item, manifest), place_of(*item.source, lane_), item.bytes);
      pinned_read.set(lane_, stream);
    }
    for (const Group& group : crossing_.groups) {
      manifest.culprit = group.items[0].leaf;
      send_group(group, Lease::take(Direction::Up, lane_, stream, group.bytes), manifest);
      // Scattering in `land` spares each result an event when it is freed, but keeps its bytes twice until then.
      buffered += group.bytes;
      if (!packed_ && buffered > staging_share_bytes())
        scatter(lane_, group, std::exchange(buffers_.back(), {}), manifest);
    }
    for (const Item& item : crossing_.large) {
      send_staged(lane_, stream, *item.source, item.wire, make_result(item, manifest));
    }
  } catch (...) {
    pinned_read.wait();
    throw;
  }
  arrived_.set(lane_, stream);
  pinned_read.wait();
}

void Upload::send_group(const Group& group, Lease lease, const Manifest& manifest) {
  fill(group, lease.data(), manifest);
  manifest.culprit = group.items[0].leaf;
  const c10::Storage& buffer = buffers_.emplace_back(allocate_device(lane_, group.bytes));
  lease.send({buffer, lane_.keys}, group.bytes);
  slice(lane_, group, buffer, manifest);
}

Place Upload::make_result(const Item& item, const Manifest& manifest) const {
  at::Tensor& result = manifest.result_of(item);
  result = shaped_like(*item.source, item.wire, allocate_device(lane_, item.bytes), lane_.keys);
  return {result.storage(), lane_.keys};
}

void Upload::land(const Manifest& manifest) {
  const bool is_finished = packed_ || buffers_.empty() || crossing_.groups[0].items.size() == 1;
  if (!arrived_.is_set() && is_finished) return;
  const LaneGuard guard(lane_);
  const c10::Stream stream = lane_.current_stream();
  arrived_.hold(stream);
  for (size_t index = 0; index < buffers_.size(); ++index) {
    const c10::Storage buffer = std::move(buffers_[index]);
    const Group& group = crossing_.groups[index];
    if (!buffer) {
      for (const Item& item : group.items) lane_.record_stream(manifest.result_of(item).storage().data_ptr(), stream);
      continue;
    }
    if (arrived_.is_set()) lane_.record_stream(buffer.data_ptr(), stream);
    if (!packed_) scatter(lane_, group, buffer, manifest);
  }
  for (const auto* items : {&crossing_.in_place, &crossing_.large}) {
    for (const Item& item : *items) {
      at::Tensor& result = manifest.result_of(item);
      lane_.record_stream(result.storage().data_ptr(), stream);
      if (item.dtype != item.wire) result = result.to(item.dtype);
    }
  }
}

}  // namespace ferry::core
