// The caching allocator behind both device and pinned memory. `device` is kHost for the latter.
#pragma once

#include "sim/model/machine.h"

namespace ferry::sim {

inline constexpr int kPoison = 0xFF;  // NaN in every floating-point type, and -1 in the signed integers.

// Returns poisoned memory from the pool of the current stream, or from the pinned pool. Throws c10::OutOfMemoryError.
std::byte* allocate_block(Machine& machine, c10::DeviceIndex device, size_t nbytes);
// Returns the block to its pool. Its own stream may reuse it at once. Work on other streams delays that only if they
// were given to record_stream.
void free_block(void* data);
// Gives up the cached blocks, except those that a held stream still needs.
void release_cache(Machine& machine, c10::DeviceIndex device);

// Memory straight from the driver, and back. Adding throws c10::OutOfMemoryError beyond the heap's limit.
MemoryBlock& add_block(Machine& machine, c10::DeviceIndex device, Stream* pool_stream, size_t size);
MemoryBlock& add_block(Machine& machine, const std::shared_ptr<MemoryBlock>& block, size_t size);
void remove_block(Machine& machine, MemoryBlock& block);

size_t allocated_bytes(const Heap& heap);
size_t reserved_bytes(const Heap& heap);

}  // namespace ferry::sim
