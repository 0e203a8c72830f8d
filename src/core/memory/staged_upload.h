#pragma once

#include "core/memory/staging.h"

namespace ferry::core {

// Streams a CPU tensor through staging into `to`, dense and as `wire`, on `stream`, which is current.
// The host waits only for staging space, and the source may be overwritten on return.
void send_staged(Lane& lane, c10::Stream stream, const at::Tensor& source, at::ScalarType wire, const Place& to);

}  // namespace ferry::core
