#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace ferry::sim {

// The `tick`-th operation of the stream in `slot`.
struct Point {
  size_t slot = 0;
  uint64_t tick = 0;
};

// A set of operations that includes everything ordered before them. It stores one count per stream.
class VectorClock {
 public:
  bool empty() const { return ticks_.empty(); }
  uint64_t tick(size_t slot) const { return slot < ticks_.size() ? ticks_[slot] : 0; }
  bool covers(Point point) const { return point.tick <= tick(point.slot); }

  bool covers(const VectorClock& other) const {
    for (size_t slot = 0; slot < other.ticks_.size(); ++slot) {
      if (!covers(Point{slot, other.ticks_[slot]})) return false;
    }
    return true;
  }

  void join(const VectorClock& other) {
    if (ticks_.size() < other.ticks_.size()) ticks_.resize(other.ticks_.size());
    for (size_t slot = 0; slot < other.ticks_.size(); ++slot) ticks_[slot] = std::max(ticks_[slot], other.ticks_[slot]);
  }

  Point advance(size_t slot) {
    if (ticks_.size() <= slot) ticks_.resize(slot + 1);
    return {slot, ++ticks_[slot]};
  }

 private:
  std::vector<uint64_t> ticks_;
};

// A position in a stream: the operations ordered before it, and the virtual time at which they have all finished.
struct Stamp {
  VectorClock clock;
  double time = 0;

  void join(const Stamp& other) {
    clock.join(other.clock);
    time = std::max(time, other.time);
  }
};

}  // namespace ferry::sim
