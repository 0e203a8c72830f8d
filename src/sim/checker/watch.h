// Turns the race checker and the recorder on and off, and hands over what they found.
#pragma once

#include <ATen/core/DimVector.h>
#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <string>
#include <vector>

namespace ferry::sim {

// Identifies a call stack of the user's program. Zero means that the thread has none.
using Site = uint32_t;
// Gives the calling thread's site. It is called under the machine's lock and from a signal handler.
using FindSite = Site (*)();

// One side of a race.
struct Accessor {
  std::string name;  // Of the operation. Empty for the host's own access.
  c10::DeviceIndex device = -1;
  c10::StreamId stream = 0;
  bool writes = false;
  Site site = 0;
};

enum class RaceKind { kEarlyRead, kEarlyWrite, kMissingWait, kEarlyReuse };

struct Race {
  RaceKind kind;
  at::DimVector shape;  // Of the tensor that `first` used.
  c10::ScalarType dtype;
  Accessor first;
  Accessor second;
  bool first_on_other_stream;  // `first` ran on another stream than the one that owns the memory.
  int64_t cause;               // Equal for races that one wait would prevent.
  int64_t count = 1;
};

enum class SlowKind { kBlockingCopy, kPageableCopy, kSmallCopies, kUnusedContext };

struct Slow {
  SlowKind kind;
  Site site;
  int64_t count;
  int64_t bytes;
  c10::DeviceIndex device;  // Of an unused context, and else -1.
};

// A bar of the timeline. It is an operation on the stream `lane`, or, if `device` is -1, a wait by the thread `lane`.
struct Span {
  std::string name;
  c10::DeviceIndex device;
  int64_t lane;
  double start;
  double end;
  size_t bytes;
  Site site;
};

struct Findings {
  std::vector<Race> races;
  std::vector<Slow> slow;
  std::vector<Span> timeline;
  int64_t copies;  // How many were checked.
  int64_t kernels;
};

// Watches every thread until a matching stop_watching. Calls nest. What was queued earlier is taken to be safe.
void start_watching(FindSite find_site, bool timeline = false);
void stop_watching();
// What has been found since the last call. Only while watching.
Findings take_findings();

}  // namespace ferry::sim
