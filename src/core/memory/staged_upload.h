#pragma once

#include "core/memory/staging.h"

namespace ferry::core {

// Copies a CPU tensor to `to` through staging, without gaps and cast to `wire`, on `stream`, which is current.
// The host waits only for staging space, and the source may be overwritten on return. One copy carries at most
// `chunk_bytes`, a multiple of kAlignment, and at most a staging block.
void send_staged(Lane& lane, c10::Stream stream, const at::Tensor& source, at::ScalarType wire, const Place& to,
                 size_t chunk_bytes = SIZE_MAX);

}  // namespace ferry::core
