// Note [The host's lead]
// Memory that the upload stream has written is reused only after the stream that consumes it has finished with it:
//   host:              upload 1, upload 2, ... upload 100, each into new memory
//   consumer's stream: step 1 is still running
// So device memory would grow with the host's lead over the device. An upload therefore waits for compute when more
// than two earlier uploads, of more than kLongestLead bytes together, have not been reached by the consumer's stream.
#pragma once

#include "core/device/event.h"
#include "core/runtime/language.h"

namespace ferry::core {

inline constexpr size_t kLongestLead = size_t{64} << 20;

// Notes that `bytes` of uploads have been handed to the caller's current stream.
void extend_lead(Lane& lane, size_t bytes);

// The host waits until its lead over the caller's current stream is within the limit.
void limit_lead(Lane& lane);

// How long the calling thread has waited in `limit_lead` altogether. That is time spent on compute, not on copies.
Clock::duration time_waited_for_compute();

}  // namespace ferry::core
