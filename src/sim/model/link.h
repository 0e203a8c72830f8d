#pragma once

#include <algorithm>
#include <iterator>
#include <map>

namespace ferry::sim {

// One direction of a device's bus on the virtual clock. It carries one copy at a time.
class Link {
 public:
  // Books the first free interval of `duration` at or after `ready`, and returns its start. Because gaps are filled, a
  // copy that waits for compute does not delay another stream's copy, whichever of the two was queued first.
  double book(double ready, double duration) {
    double start = ready;
    auto next = booked_.upper_bound(ready);
    if (next != booked_.begin()) start = std::max(start, std::prev(next)->second);
    for (; next != booked_.end() && next->first < start + duration; ++next) start = next->second;
    if (duration == 0) return start;
    if (next != booked_.begin() && std::prev(next)->second == start) {
      std::prev(next)->second = start + duration;
    } else {
      booked_.emplace_hint(next, start, start + duration);
    }
    if (booked_.size() > kRemembered) booked_.erase(booked_.begin());
    return start;
  }

 private:
  static constexpr size_t kRemembered = 1024;
  std::map<double, double> booked_;  // From start to end.
};

}  // namespace ferry::sim
