#pragma once

#include <deque>
#include <vector>

#include "core/memory/staging.h"

namespace ferry::core {

// A dense host tensor, and where its values lie in a parcel.
struct Delivery {
  at::Tensor result;
  size_t offset;
  size_t bytes;
  at::ScalarType wire;
  uint32_t leaf;
};

// A run of device memory, and the host tensors that it fills.
struct Parcel {
  c10::Storage memory;
  size_t start;
  size_t bytes;
  std::vector<Delivery> deliveries;
};

// Empties parcels through staging, on `stream`, which is current. The host waits when staging is full, for half of
// what is in flight, and once in `finish`.
class Drain {
 public:
  Drain(Lane& lane, c10::Stream stream, size_t& culprit) : lane_(lane), stream_(stream), culprit_(culprit) {}
  Drain(const Drain&) = delete;
  Drain& operator=(const Drain&) = delete;
  // After an error, waits for the copies that still read the parcels.
  ~Drain();

  void add(Parcel parcel);
  void finish() { deliver(in_flight_.size()); }

 private:
  struct Piece {
    std::shared_ptr<Parcel> parcel;
    size_t begin;  // in the parcel
    size_t bytes;
    size_t offset;  // in the lease
  };
  struct Load {
    Lease lease;
    size_t capacity;
    size_t used = 0;
    std::vector<Piece> pieces{};
  };

  Load& load_with_room(size_t bytes);
  void deliver(size_t loads);
  void unpack(const Load& load) const;

  Lane& lane_;
  c10::Stream stream_;
  size_t& culprit_;
  std::deque<Load> in_flight_;
};

}  // namespace ferry::core
