// The caching allocator behind both device and pinned memory. `device` is kHost for the latter.
#pragma once

#include "sim/model/machine.h"

namespace ferry::sim {

// Returns poisoned memory from the pool of the current stream, or from the pinned pool. Throws c10::OutOfMemoryError.
std::byte* allocate_block(Machine& machine, c10::DeviceIndex device, size_t nbytes);
// Its own stream may have the block again at once, without regard to what other streams have queued, unless they
// were named to record_stream.
void free_block(void* data);
// Gives up the cached blocks, except those that a held stream still needs.
void release_cache(Machine& machine, c10::DeviceIndex device);

size_t allocated_bytes(const Heap& heap);
size_t reserved_bytes(const Heap& heap);

}  // namespace ferry::sim
