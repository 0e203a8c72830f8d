#include "core/memory/staged_download.h"

#include "core/memory/host_copy.h"

namespace ferry::core {

Drain::~Drain() {
  try {
    for (const Load& load : in_flight_) load.lease.wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the error that is unwinding says it already
  }
}

void Drain::add(Parcel parcel) {
  const auto shared = std::make_shared<Parcel>(std::move(parcel));
  for (size_t begin = 0; begin < shared->bytes;) {
    const size_t bytes = std::min(staging_block_bytes(), shared->bytes - begin);
    culprit_ = shared->deliveries[0].leaf;
    Load& load = load_with_room(bytes);
    culprit_ = shared->deliveries[0].leaf;
    load.pieces.push_back({shared, begin, bytes, load.used});
    load.lease.receive({shared->memory, lane_.keys, shared->start + begin}, bytes, load.used);
    load.used += align_up(bytes);
    begin += bytes;
  }
  // The caller's own stream orders the next use of this memory, so it need not be held until the copies end.
  if (stream_ != lane_.download_stream) shared->memory = {};
}

Drain::Load& Drain::load_with_room(size_t bytes) {
  if (!in_flight_.empty() && in_flight_.back().used + bytes <= in_flight_.back().capacity) return in_flight_.back();
  const size_t capacity = std::max(bytes, staging_block_bytes());
  while (!in_flight_.empty()) {
    if (auto lease = Lease::try_take(Direction::Down, lane_, stream_, capacity)) {
      return in_flight_.emplace_back(Load{std::move(*lease), capacity});
    }
    deliver((in_flight_.size() + 1) / 2);
  }
  return in_flight_.emplace_back(Load{Lease::take(Direction::Down, lane_, stream_, capacity), capacity});
}

void Drain::deliver(size_t loads) {
  if (loads == 0) return;
  in_flight_[loads - 1].lease.wait();
  for (; loads > 0; --loads) {
    in_flight_.front().lease.mark_complete();
    unpack(in_flight_.front());
    in_flight_.pop_front();
  }
}

void Drain::unpack(const Load& load) const {
  std::vector<HostCopy> verbatim;
  for (const Piece& piece : load.pieces) {
    for (const Delivery& delivery : piece.parcel->deliveries) {
      const size_t begin = std::max(piece.begin, delivery.offset);
      const size_t end = std::min(piece.begin + piece.bytes, delivery.offset + delivery.bytes);
      if (begin >= end) continue;
      const size_t element = c10::elementSize(delivery.wire);
      const at::Tensor& result = delivery.result;
      auto* to =
          static_cast<std::byte*>(result.mutable_data_ptr()) + (begin - delivery.offset) / element * result.itemsize();
      const std::byte* from = load.lease.data() + piece.offset + (begin - piece.begin);
      if (delivery.wire == result.scalar_type()) {
        verbatim.push_back({to, from, end - begin});
      } else {
        culprit_ = delivery.leaf;
        convert_on_host(to, result.scalar_type(), from, delivery.wire, static_cast<int64_t>((end - begin) / element));
      }
    }
  }
  copy_on_host(verbatim);
}

}  // namespace ferry::core
