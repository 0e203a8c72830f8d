// The worker's side of the hand-off: the segments that it writes batches into.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/handoff/segment.h"

namespace ferry::core {

// A segment that this process has made. Only its pages that were used cost memory.
class Segment {
 public:
  explicit Segment(size_t capacity);

  bool has_room_for(size_t bytes) const { return align_up(used_) + bytes <= id.capacity; }
  // The offset of `bytes` of new space.
  size_t allocate(size_t bytes);

 private:
  const Descriptor file_;

 public:
  const SegmentId id;
  const SegmentMapping mapping;

 private:
  friend class SegmentPool;

  // Whether a batch of this size fits, and uses at least a quarter of the memory.
  bool suits(size_t bytes) const;

  size_t used_ = SegmentMapping::kFirstOffset;
  size_t committed_ = 0;
  uint64_t last_needed_ = 0;  // the number of the last batch that it held and suited
};

// The segments of one worker, for one thread at a time. The pool never waits for the loader: if no segment is free it
// makes one. It stays bounded by closing those that are idle, too large, or held by a batch that the user keeps.
class SegmentPool {
 public:
  // An empty segment with room for `bytes`, of a batch that has `written` bytes in other segments already. It is not
  // handed out again while any copy of the pointer lives.
  std::shared_ptr<Segment> acquire(size_t bytes, size_t written);
  // Passes the segments of a finished batch to the loader.
  void send(std::span<const std::shared_ptr<Segment>> segments);

 private:
  bool is_worth_keeping(const Segment& segment) const;

  std::vector<std::shared_ptr<Segment>> segments_;
  uint64_t batches_ = 0;
  size_t last_batch_bytes_ = 0;
};

// Whether other processes of this user can open this one's segments. They cannot without /proc, or after this process
// has changed its user.
bool can_share_segments();

}  // namespace ferry::core
