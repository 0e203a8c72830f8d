// The state that all entry points share.
#pragma once

#include <array>
#include <bitset>
#include <unordered_map>

#include "abi.h"
#include "address_space.h"
#include "timeline.h"

namespace standin {

inline constexpr int kDeviceCount = 4;

// In the order of COUNTERS in standin.py.
struct Counters {
  int64_t h2d;
  int64_t d2h;
  int64_t d2d;
  int64_t bytes;
  int64_t pageable;
  int64_t side_copies;
  int64_t kernels;
  int64_t stream_waits;
  int64_t event_records;
  int64_t device_allocs;
  int64_t pinned_allocs;
  // These are filled in when the counters are read.
  int64_t host_waits;
  int64_t device_bytes;
  int64_t pinned_bytes;
};

struct Thread {
  int device = 0;
  Status last_error = kSuccess;
  int64_t waits = 0;
};

Thread& this_thread();

// Remembers `error` for cudaGetLastError, and returns it.
Status refuse(Status error);

struct Runtime {
  Runtime();

  // Like the driver, these create the context of the device in question.
  int use_current_device();
  Stream& use_stream(void* handle);

  bool drops_device_work() const { return timeline.schedule == Schedule::HostOnly; }

  std::mutex mutex;
  Timeline timeline;
  AddressSpace memory;
  Counters counters{};
  std::bitset<kDeviceCount> contexts;
  std::array<Stream*, kDeviceCount> default_streams{};
  std::unordered_map<const void*, const char*> kernel_names;
};

// The runtime, locked for the length of one call.
class Call {
 public:
  Call();
  Runtime* operator->() const { return &runtime_; }

  // The host waits.
  void wait(Moment moment);
  void wait_for_device(int device);

 private:
  Runtime& runtime_;
  std::unique_lock<std::mutex> lock_;
};

}  // namespace standin
