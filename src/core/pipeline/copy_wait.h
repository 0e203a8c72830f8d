#pragma once

#include <ferry/detail/pipeline.h>

#include "core/device/lead.h"
#include "core/device/timing.h"

namespace ferry::core {

// Adds the time of its life to the copies' share of a loop's waits, and so the waits that it queues on the device.
class CopyWait {
 public:
  explicit CopyWait(detail::PrefetchTotals& totals) : totals_(totals) {}
  CopyWait(const CopyWait&) = delete;
  CopyWait& operator=(const CopyWait&) = delete;
  ~CopyWait() { totals_.copy_wait += std::chrono::duration<double>(now() - begin_).count(); }

 private:
  // This clock stands still while the loop waits for its own compute: Note [The host's lead].
  static Clock::time_point now() { return Clock::now() - time_waited_for_compute(); }

  detail::PrefetchTotals& totals_;
  const StreamWaits::Scope on_device_{*totals_.on_device};
  const Clock::time_point begin_ = now();
};

}  // namespace ferry::core
