#include "core/memory/staged_download.h"

#include "core/memory/host_copy.h"

namespace ferry::core {

StagedDownload::~StagedDownload() {
  try {
    for (const InFlight& block : in_flight_) block.lease.wait();
    direct_copies_.synchronize();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first error is already on its way
  }
}

void StagedDownload::add(DeviceRange range) {
  total_bytes_ += range.bytes;
  const auto shared = std::make_shared<DeviceRange>(std::move(range));
  if (shared->is_direct) {
    direct_.push_back(shared);
    current_leaf_ = shared->targets[0].leaf;
    queue_copy(place_of(shared->targets[0].result, lane_), {shared->memory, lane_.keys, shared->start}, shared->bytes);
    direct_copies_.record(lane_, stream_);
  }
  for (size_t begin = 0; !shared->is_direct && begin < shared->bytes;) {
    const size_t bytes = std::min(staging_block_bytes(), shared->bytes - begin);
    current_leaf_ = shared->targets[0].leaf;
    InFlight& block = block_with_room(bytes);
    current_leaf_ = shared->targets[0].leaf;
    block.chunks.push_back({shared, begin, bytes, block.used});
    block.lease.receive({shared->memory, lane_.keys, shared->start + begin}, bytes, block.used);
    block.used += align_up(bytes);
    begin += bytes;
  }
  // The caller's own stream orders the next use of this memory, so it need not be held until the copies end.
  if (stream_ != lane_.download_stream) shared->memory = {};
}

StagedDownload::InFlight& StagedDownload::block_with_room(size_t bytes) {
  if (!in_flight_.empty() && in_flight_.back().used + bytes <= in_flight_.back().capacity) return in_flight_.back();
  const size_t capacity = std::max(bytes, staging_block_bytes());
  while (!in_flight_.empty()) {
    if (auto lease = Lease::try_take(Direction::Down, lane_, stream_, capacity)) {
      return in_flight_.emplace_back(InFlight{std::move(*lease), capacity});
    }
    unpack_oldest();
  }
  return in_flight_.emplace_back(InFlight{Lease::take(Direction::Down, lane_, stream_, capacity), capacity});
}

void StagedDownload::finish() {
  while (!in_flight_.empty()) unpack_oldest();
  if (const Event direct_copies = std::move(direct_copies_); !direct_copies.query()) direct_copies.synchronize();
}

void StagedDownload::unpack_oldest() {
  InFlight& block = in_flight_.front();
  block.lease.wait();
  block.lease.mark_complete();
  unpack(block);
  in_flight_.pop_front();
}

void StagedDownload::unpack(const InFlight& block) const {
  std::vector<HostCopy> verbatim;
  for (const Chunk& chunk : block.chunks) {
    for (const HostTarget& target : chunk.range->targets) {
      const size_t begin = std::max(chunk.begin, target.offset);
      const size_t end = std::min(chunk.begin + chunk.bytes, target.offset + target.bytes);
      if (begin >= end) continue;
      const size_t element = c10::elementSize(target.wire);
      const at::Tensor& result = target.result;
      auto* to =
          static_cast<std::byte*>(result.mutable_data_ptr()) + (begin - target.offset) / element * result.itemsize();
      const std::byte* from = block.lease.data() + chunk.offset + (begin - chunk.begin);
      if (target.wire == result.scalar_type()) {
        verbatim.push_back({to, from, end - begin});
      } else {
        current_leaf_ = target.leaf;
        convert_on_host(to, result.scalar_type(), from, target.wire, static_cast<int64_t>((end - begin) / element));
      }
    }
  }
  // Results of a few MiB are likely to get memory that was in use just now, and to be read at once.
  copy_on_host(verbatim, total_bytes_ > staging_block_bytes() ? Warmth::Cold : Warmth::Cached);
}

}  // namespace ferry::core
