#pragma once

#include <c10/core/Device.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "sim/model/vector_clock.h"

namespace ferry::sim {

struct Stream;

inline constexpr c10::DeviceIndex kHost = -1;
inline constexpr size_t kDeviceAlignment = 512;

size_t page_size();

// The pointers that cudaMalloc returns have this bit set. No valid address has, so host code that follows one crashes,
// as it would with a GPU.
inline constexpr uintptr_t kDevicePointerBit = uintptr_t{1} << 55U;

// Where the bytes behind a host or device pointer are.
inline std::byte* backing_address(const void* pointer) {
  return std::bit_cast<std::byte*>(std::bit_cast<uintptr_t>(pointer) & ~kDevicePointerBit);
}

// One use of memory between its allocation and its release.
struct Allocation {
  uint64_t generation;  // Differs between any two allocations in one block.
  Stream* pool_stream;
};

// A piece of device or pinned memory, in use or cached. A pinned block shares its pages with nothing else, unless it is
// `registered`.
struct MemoryBlock {
  MemoryBlock(size_t capacity, c10::DeviceIndex device, Stream* pool_stream);
  // Pins memory that the program owns, as cudaHostRegister does.
  MemoryBlock(std::byte* data, size_t size);
  MemoryBlock(const MemoryBlock&) = delete;
  MemoryBlock& operator=(const MemoryBlock&) = delete;
  ~MemoryBlock();

  bool pinned() const { return device == kHost; }
  void record_stream(Stream* stream) {
    if (stream != pool_stream &&
        std::find(recorded_streams.begin(), recorded_streams.end(), stream) == recorded_streams.end())
      recorded_streams.push_back(stream);
  }

  Allocation allocation_at(const std::byte* address) const;

  const size_t capacity;
  const c10::DeviceIndex device;
  Stream* const pool_stream;  // The stream whose pool it belongs to. Null if pinned.
  const bool registered = false;
  std::byte* data = nullptr;
  size_t size = 0;                        // The bytes that count in the statistics, at most `capacity`.
  uint64_t generation = 0;                // How often it has been handed out.
  std::vector<Stream*> recorded_streams;  // The streams given to record_stream.
  VectorClock busy;                       // What must finish before it is handed out again.
  // On cuda, torch's allocator splits a block. These are the latest allocations in it, by address.
  std::map<const std::byte*, Allocation> parts;
};

}  // namespace ferry::sim
