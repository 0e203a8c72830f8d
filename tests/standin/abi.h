// The parts of CUDA's binary interface that the stand-in needs, so that it builds without a toolkit.
#pragma once

#include <cstddef>

#define STANDIN_API extern "C" __attribute__((visibility("default")))

namespace standin {

enum Status : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kMemoryAllocation = 2,
  kInvalidDevice = 101,
  kNotReady = 600,
  kNotSupported = 801,
};

struct Extent {
  unsigned x;
  unsigned y;
  unsigned z;
};

// The leading members of cudaLaunchConfig_t.
struct Launch {
  Extent grid;
  Extent block;
  size_t shared_bytes;
  void* stream;
};

// The leading members of cudaPointerAttributes.
struct PointerAttributes {
  enum Kind : int { kPageable = 0, kPinned = 1, kDevice = 2 };

  Kind kind;
  int device;
  const void* device_pointer;
  const void* host_pointer;
};

}  // namespace standin
