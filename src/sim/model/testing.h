// Controls for the project's own tests. They are not part of the public interface.
#pragma once

#include <c10/core/Stream.h>

#include <cstdint>

namespace ferry::sim {

enum class Fault { kDeviceAllocation, kPinnedAllocation, kCopy };

// Makes the `nth` next call of that kind throw, once: c10::OutOfMemoryError for an allocation, cached or not, and
// c10::Error for a copy to, from or between devices. Zero withdraws the request.
void inject_fault(Fault fault, int64_t nth = 1);
// Whether it has thrown since the last inject_fault.
bool fault_fired(Fault fault);

// Queues a kernel that runs until `release`, so that nothing behind it finishes. If the calling thread waits for it,
// the hold ends at once. If another thread does, that thread blocks, and ends the hold after five seconds.
int64_t hold(c10::Stream stream);
// Returns false if a wait had ended the hold already.
bool release(int64_t hold);

// How often an event has been recorded.
int64_t event_records();

}  // namespace ferry::sim
