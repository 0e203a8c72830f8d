#pragma once

#include <list>
#include <map>

#include "core/memory/tensors.h"

namespace ferry::core {

// The host memory for one device's activations: pinned slabs, which are cut up anew in each step. Only the lane's
// activation stream reads and writes them, so a range may be taken again while copies on it are still queued. Torch's
// own pinned cache would wait for those copies, and so grow with the host's lead.
class ActivationPool {
 public:
  struct Slab {
    c10::Storage memory;
    bool pinned;
    std::map<size_t, size_t> free{};  // from offset to length
    size_t last_step = 0;             // in which it was made, or a range came back
  };

  struct Range {
    std::list<Slab>::iterator slab;
    size_t offset, bytes;

    Place place() const { return {slab->memory, kHostKeys, offset}; }
  };

  explicit ActivationPool(const Lane& lane) : lane_(lane) {}

  // Ranges of `bytes` in all, and a single one if possible. If no more can be pinned, it warns and returns ordinary
  // memory, which the driver copies while the host waits.
  std::vector<Range> take(size_t bytes);
  void give_back(const std::vector<Range>& ranges);

  // Lets go of the slabs that many steps have not used, and allows another attempt at pinning.
  void begin_step();

 private:
  Range cut(std::list<Slab>::iterator slab, size_t offset, size_t bytes);
  bool grow(size_t bytes);

  const Lane& lane_;
  std::list<Slab> slabs_;  // oldest first
  size_t pinned_bytes_ = 0;
  size_t free_bytes_ = 0;
  size_t step_ = 0;
  bool can_pin_ = true;
};

}  // namespace ferry::core
