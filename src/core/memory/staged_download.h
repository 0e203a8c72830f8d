#pragma once

#include <deque>
#include <vector>

#include "core/memory/staging.h"

namespace ferry::core {

// A dense host tensor to fill, and where its values lie in a DeviceRange.
struct HostTarget {
  at::Tensor result;
  size_t offset;
  size_t bytes;
  at::ScalarType wire;
  uint32_t leaf;
};

// Consecutive bytes of device memory, and the host tensors that they fill.
struct DeviceRange {
  c10::Storage memory;
  size_t start;
  size_t bytes;
  std::vector<HostTarget> targets;
  bool is_direct = false;  // its one target is pinned and needs no cast, so the device writes it without staging
};

// Copies device ranges to their host tensors through staging, on `stream`, which is current. The host unpacks each
// staging block as soon as it has arrived, while the link carries the next ones.
class StagedDownload {
 public:
  StagedDownload(Lane& lane, c10::Stream stream, size_t& current_leaf)
      : lane_(lane), stream_(stream), current_leaf_(current_leaf) {}
  StagedDownload(const StagedDownload&) = delete;
  StagedDownload& operator=(const StagedDownload&) = delete;
  // After an error, waits for the copies that still read the ranges.
  ~StagedDownload();

  // The host waits only if staging is full.
  void add(DeviceRange range);
  // The host waits until every target is final.
  void finish();

 private:
  // The part of a range that one copy brings into one staging block.
  struct Chunk {
    std::shared_ptr<DeviceRange> range;
    size_t begin;  // in the range
    size_t bytes;
    size_t offset;  // in the lease
  };
  struct InFlight {
    Lease lease;
    size_t capacity;
    size_t used = 0;
    std::vector<Chunk> chunks{};
  };

  InFlight& block_with_room(size_t bytes);
  void unpack_oldest();
  void unpack(const InFlight& block) const;

  Lane& lane_;
  c10::Stream stream_;
  size_t& current_leaf_;
  std::deque<InFlight> in_flight_;
  std::vector<std::shared_ptr<DeviceRange>> direct_;
  size_t total_bytes_ = 0;
  Event direct_copies_;
};

}  // namespace ferry::core
