#pragma once

#include <map>
#include <vector>

#include "sim/checker/watch.h"
#include "sim/model/machine.h"

namespace ferry::sim {

// Counts, per site, the copies that would be slow on a real device.
class SlowPatterns {
 public:
  void note(const Operation& operation, Site site);
  void note_context(c10::DeviceIndex device, Site site);
  std::vector<Slow> take();

 private:
  // A thread's latest small copies in one direction, with no computation between them.
  struct Run {
    Kind kind = Kind::kKernel;
    size_t length = 0;
    std::vector<std::pair<Site, size_t>> untallied;
  };

  void tally(SlowKind kind, Site site, size_t bytes);
  void note_use(c10::DeviceIndex device);

  std::map<std::pair<SlowKind, Site>, Slow> tallies_;
  std::map<int, Run> runs_;  // By thread.
  std::map<c10::DeviceIndex, Site> unused_contexts_;
  std::vector<Slow> context_changes_;
};

}  // namespace ferry::sim
