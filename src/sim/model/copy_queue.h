#pragma once

#include <cstddef>
#include <list>
#include <memory>

#include "sim/model/memory_block.h"
#include "sim/model/vector_clock.h"

namespace ferry::sim {

class Observer;

struct Copy {
  Point point;
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  size_t size = 0;
  // These keep the memory alive. Null for pageable memory.
  std::shared_ptr<MemoryBlock> to_block;
  std::shared_ptr<MemoryBlock> from_block;
  std::unique_ptr<std::byte[]> staged;

  // Copies the source into `staged`, so that later changes to it have no effect.
  void stage();
};

// The copies of all streams whose bytes have not moved yet.
//
// Note [As late as allowed]
// A kernel runs in its caller, so the copies ordered before it must run first. If that also finished a download, then
//     y = x.to("cpu", non_blocking=True); x.add_(1); print(y)
// would print the right values by luck. So a download has two steps. It *runs*, reading the device, when its stream
// gets that far. It *lands*, writing host memory, only once the host has waited for it or another copy needs the bytes.
class CopyQueue {
 public:
  CopyQueue(const VectorClock& known, Observer* const& observer) : known_(known), observer_(observer) {}

  void push(Copy copy);
  // Runs the copies in `clock`.
  void run(const VectorClock& clock);
  // Lands the downloads that the host knows to have finished.
  void land_known();
  // Lands the downloads that overlap the range.
  void land(const std::byte* data, size_t size);
  // Whether a copy that has not run reads or writes the range.
  bool uses(const std::byte* data, size_t size) const;

 private:
  using Copies = std::list<Copy>;
  void run_one(Copies::iterator copy);
  void move_bytes(const Copy& copy);

  const VectorClock& known_;
  Observer* const& observer_;
  Copies queued_;            // In the order of queueing, which agrees with happens-before.
  Copies landing_;           // Downloads that have run but not landed.
  size_t staged_bytes_ = 0;  // Of queued_.
};

}  // namespace ferry::sim
