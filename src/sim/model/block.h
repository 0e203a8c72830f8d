#pragma once

#include <c10/core/Device.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "sim/model/vector_clock.h"

namespace ferry::sim {

struct Stream;

inline constexpr c10::DeviceIndex kHost = -1;
inline constexpr size_t kDeviceAlignment = 512;

size_t page_size();

// A piece of device or pinned memory, in use or cached. A pinned block shares its pages with nothing else.
struct Block {
  Block(size_t capacity, c10::DeviceIndex device, Stream* pool_stream);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  bool pinned() const { return device == kHost; }
  void record_stream(Stream* stream) {
    if (stream != pool_stream &&
        std::find(recorded_streams.begin(), recorded_streams.end(), stream) == recorded_streams.end())
      recorded_streams.push_back(stream);
  }

  const size_t capacity;
  const c10::DeviceIndex device;
  Stream* const pool_stream;  // The stream whose pool it belongs to. Null if pinned.
  std::byte* data = nullptr;
  size_t size = 0;                        // The bytes that count in the statistics, at most `capacity`.
  uint64_t generation = 0;                // How often it has been handed out.
  std::vector<Stream*> recorded_streams;  // The streams given to record_stream.
  VectorClock busy;                       // What must finish before it is handed out again.
};

}  // namespace ferry::sim
