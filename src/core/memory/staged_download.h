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

// Consecutive bytes of device memory, and the host tensors that it fills.
struct DeviceRange {
  c10::Storage memory;
  size_t start;
  size_t bytes;
  std::vector<HostTarget> targets;
};

// Copies device ranges to their host tensors through staging, on `stream`, which is current. When staging is full, the
// host waits for the older half of the copies. It waits once more in `finish`.
class StagedDownload {
 public:
  StagedDownload(Lane& lane, c10::Stream stream, size_t& current_leaf)
      : lane_(lane), stream_(stream), current_leaf_(current_leaf) {}
  StagedDownload(const StagedDownload&) = delete;
  StagedDownload& operator=(const StagedDownload&) = delete;
  // After an error, waits for the copies that still read the ranges.
  ~StagedDownload();

  void add(DeviceRange range);
  void finish() { unpack_oldest(in_flight_.size()); }

 private:
  // The part of a range that one copy brings into one staging block.
  struct Chunk {
    std::shared_ptr<DeviceRange> range;
    size_t begin;  // in the range
    size_t bytes;
    size_t offset;  // in the lease
  };
  struct Block {
    Lease lease;
    size_t capacity;
    size_t used = 0;
    std::vector<Chunk> chunks{};
  };

  Block& block_with_room(size_t bytes);
  void unpack_oldest(size_t blocks);
  void unpack(const Block& block) const;

  Lane& lane_;
  c10::Stream stream_;
  size_t& current_leaf_;
  std::deque<Block> in_flight_;
};

}  // namespace ferry::core
