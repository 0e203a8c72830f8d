// The simulator's whole state, behind one lock.
//
// Note [The lock]
// Code that holds the lock never calls the dispatcher, frees a tensor, takes the GIL or touches a protected page. That
// is why any thread may take the lock at any time: with or without the GIL, in a deleter, or in a signal handler.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Stream.h>

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "ferry/sim.h"
#include "sim/model/copy_queue.h"
#include "sim/model/link.h"
#include "sim/model/memory_block.h"
#include "sim/model/operation.h"
#include "sim/model/testing.h"

namespace ferry::sim {

inline constexpr auto kSim = c10::DeviceType::PrivateUse1;
inline constexpr int kMostDevices = 16;
inline constexpr size_t kDefaultMemory = size_t{16} << 30;

// As in torch.cuda: beside the default stream, a pool of streams for each priority, handed out in turn.
inline constexpr int kPriorities = 4;
inline constexpr int kStreamsPerPool = 32;
inline constexpr int kStreamsPerDevice = 1 + kPriorities * kStreamsPerPool;

struct Capture;

// A recorded position in a stream, and how often the host has queried it.
struct Event {
  Stamp stamp;
  int polls = 0;
  int64_t queued_at_first_poll = 0;
};

struct Stream {
  c10::DeviceIndex device;
  c10::StreamId id;
  size_t slot;                       // Its index in every vector clock.
  Stamp tail;                        // The end of what has been queued.
  Event polled;                      // Serves queries of the stream itself.
  std::shared_ptr<Capture> capture;  // Set while it records a graph instead of running.
};

// The memory of a device, or the pinned memory.
struct Heap {
  size_t limit = kDefaultMemory;
  c10::CachingDeviceAllocator::DeviceStats stats;
  std::map<Stream*, std::multimap<size_t, MemoryBlock*>> cached;  // Free blocks, per stream and by size.
};

struct Device {
  bool has_context = false;
  Heap heap;
  Link up, down, peer;
  // When the last device-wide synchronize returned. No operation starts earlier. Otherwise an idle worker thread,
  // whose clock lags, would queue its copies in the past, where they cost nothing.
  double synchronized_at = 0;
  std::array<Stream*, kStreamsPerDevice> streams{};
  std::array<int, kPriorities> next_stream{};
};

// The tensors of the copy_ that a thread is in. cudaMemcpyAsync gets only addresses, and reports name a shape.
struct CopyInProgress {
  Use from;
  Use to;
  bool blocking;
};

struct HostThread {
  c10::DeviceIndex device = 0;
  std::array<c10::StreamId, kMostDevices> streams{};
  int number = -1;  // Given on first use of the clock.
  double time = 0;
  int64_t waits = 0;
  int64_t queued = 0;  // How many operations it has queued.
  const CopyInProgress* copy = nullptr;
  int locks = 0;  // Not zero while it holds the machine's lock or waits for it.
};
HostThread& this_thread();

// A kernel that ends only when a test says so.
struct Hold {
  Point point;
  std::thread::id owner;
  // The current run of polls that it has refused.
  std::chrono::steady_clock::time_point first_poll{};
  std::chrono::steady_clock::time_point last_poll{};
};

struct Machine {
  Stream& stream(c10::Stream stream);
  Stream& add_stream(c10::DeviceIndex device, c10::StreamId id);
  Heap& heap(c10::DeviceIndex device) { return device == kHost ? pinned : devices[device].heap; }
  // The block that `pointer` lies in, or null.
  std::shared_ptr<MemoryBlock> find(const void* pointer) const;
  void create_context(c10::DeviceIndex device);
  // The calling thread, with its clock started.
  HostThread& clocked_thread();
  void advance_host(double time);
  // Throws if a test has asked for this call to fail.
  void maybe_fail(Fault fault);

  std::array<Device, kMostDevices> devices;
  Heap pinned;
  std::deque<Stream> streams;  // By slot.
  std::map<const std::byte*, std::shared_ptr<MemoryBlock>> blocks;
  // The operations that the host has seen finish. What one thread has seen counts as known to all.
  VectorClock known;
  Observer* observer = nullptr;
  CopyQueue copies{known, observer};
  Counters counters;
  int64_t event_records = 0;
  Costs costs;
  double latest_host_time = 0;
  int threads = 0;
  std::map<int64_t, Hold> holds;
  std::condition_variable hold_ended;
  std::array<int64_t, 3> calls_until_fault{};
  std::array<bool, 3> fault_fired{};
};

// Holds the lock. Throws in a child that was forked after the first use of a device.
class Locked {
 public:
  Locked();
  Machine* operator->() const { return &machine_; }
  Machine& operator*() const { return machine_; }
  std::unique_lock<std::mutex>& lock() { return lock_; }

 private:
  struct Count {
    Count() { ++this_thread().locks; }
    Count(const Count&) = delete;
    Count& operator=(const Count&) = delete;
    ~Count() { --this_thread().locks; }
  };

  Count count_;
  Machine& machine_;
  std::unique_lock<std::mutex> lock_;
};

// How torch reaches the model: as the device `sim`, or as `cuda` through the stand-in for CUDA's runtime. A process has
// one front end. The runtime sets it before torch is loaded.
struct FrontEnd {
  c10::DeviceType type = kSim;
  const char* name = "sim";
  Stream& (*find_stream)(c10::Stream stream) = [](c10::Stream stream) -> Stream& { return Locked()->stream(stream); };
};
FrontEnd& front_end();
// The calling thread's current stream. Like `FrontEnd::find_stream`, it must be called outside the lock.
Stream& current_stream(c10::DeviceIndex device);

// For timing the host on cuda: while it is set, calls are only counted and the device's work is dropped.
std::atomic<bool>& host_only();

// Zero until the simulator is enabled.
std::atomic<int>& device_count();
// Resolves -1 to the current device, and throws if there is no such device.
c10::DeviceIndex checked_index(c10::DeviceIndex device);
bool in_bad_fork();
// A hook that runs before each copy, outside the lock. The checker uses it to notice newly loaded libraries.
std::atomic<void (*)()>& before_transfer();

}  // namespace ferry::sim
