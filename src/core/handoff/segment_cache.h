// The loader's side of the hand-off: the workers' segments, mapped once and read many times.
//
// A segment stays mapped while its worker has it open, or while a tensor lies in it. Once the worker has closed it,
// only the pages under such tensors keep their memory and their addresses. The loader's process holds no descriptor for
// any segment.
//
// Note [Fork with a shared batch]
// A forked child shares a segment with its parent, and does not get a copy of it:
//   parent: fork, drop the batch, the worker writes the next batch into the segment
//   child:                                                                           read the batch that it inherited
// So the segment of a tensor that lived through a fork is retired, and never reused. The tensor's pages are discarded
// only once those children have ended.
#pragma once

#include <memory>

#include "core/handoff/segment.h"

namespace ferry::core {

inline constexpr size_t kSmallestLentRange = size_t{16} << 10;

struct CachedSegment;

// Access to a segment that has been sent. The worker gets it back when this and all storage from `take` are gone.
class SegmentReader {
 public:
  explicit SegmentReader(const SegmentId& id);
  SegmentReader(SegmentReader&&) noexcept = default;
  SegmentReader& operator=(SegmentReader&&) = delete;
  ~SegmentReader();

  const std::byte* data() const;
  // Storage with the bytes of a range, which overlaps no other that is taken. A large range stays in the segment. A
  // small one is copied out, so that a user who keeps only the labels of each batch holds no segment. Where the
  // rest of a segment cannot be freed, only a range that is most of the batch's bytes stays.
  c10::Storage take(size_t offset, size_t bytes, size_t batch_bytes) const;

 private:
  std::shared_ptr<CachedSegment> segment_;
};

// Lets go of the segments that their workers have closed. A background thread also does this several times a second.
void release_closed_segments();

}  // namespace ferry::core
