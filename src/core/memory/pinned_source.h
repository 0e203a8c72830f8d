// The one source of the pinned memory that torchferry keeps: staging blocks, and the slabs of weights and activations.
#pragma once

#include "core/memory/tensors.h"

namespace ferry::core {

// Pinned memory that counts in `stats()` while it lives. If there is none, it frees torch's idle pinned memory and
// tries once more, unless the caller `can_do_without`. Null if that fails too.
c10::Storage try_pin(const Lane& lane, size_t bytes, bool can_do_without = false);

// Call it when making do with less, or with ordinary memory.
void report_pinned_shortage();

// Gives torch's idle pinned memory back to the system.
void release_idle_pinned_memory(const Lane& lane);

}  // namespace ferry::core
