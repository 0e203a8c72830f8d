// The simulator's whole state, behind one lock.
//
// Note [The lock]
// Under the lock nothing calls the dispatcher, drops a tensor, takes the GIL or touches a protected page. So any
// thread may take it at any time, with or without the GIL, in a deleter and in the checker's fault handler.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Stream.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "ferry/sim.h"
#include "sim/model/block.h"
#include "sim/model/copy_queue.h"
#include "sim/model/link.h"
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

// A place in a stream that the host can poll.
struct Event {
  Stamp stamp;
  int polls = 0;
  int64_t queued_at_first_poll = 0;
};

struct Stream {
  c10::DeviceIndex device;
  c10::StreamId id;
  size_t slot;  // In vector clocks.
  Stamp tail;
  Event polled;  // For queries of the stream itself.
};

// The memory of a device, or the pinned memory.
struct Heap {
  size_t limit = kDefaultMemory;
  c10::CachingDeviceAllocator::DeviceStats stats;
  std::map<Stream*, std::multimap<size_t, Block*>> cached;  // For each stream, by the size they can serve.
};

struct Device {
  bool has_context = false;
  Heap heap;
  Link up, down, peer;
  // When a thread last returned from waiting for the whole device. Nothing starts earlier, or a worker thread that
  // has long been idle would queue its copies in the past, where they cost nothing.
  double synchronized_at = 0;
  std::array<Stream*, kStreamsPerDevice> streams{};
  std::array<int, kPriorities> next_stream{};
};

struct HostThread {
  c10::DeviceIndex device = 0;
  std::array<c10::StreamId, kMostDevices> streams{};
  int number = -1;  // Given on first use of the clock.
  double time = 0;
  int64_t waits = 0;
  int64_t queued = 0;
  int locks = 0;  // Not zero while it holds the machine's lock or waits for it.
};
HostThread& this_thread();

// A kernel that ends only when a test says so.
struct Hold {
  Point point;
  std::thread::id owner;
};

struct Machine {
  Stream& stream(c10::Stream stream);
  Stream& current_stream(c10::DeviceIndex device);
  Heap& heap(c10::DeviceIndex device) { return device == kHost ? pinned : devices[device].heap; }
  // The block that `pointer` lies in, or null.
  std::shared_ptr<Block> find(const void* pointer) const;
  void create_context(c10::DeviceIndex device);
  // The calling thread, with its clock started.
  HostThread& clocked_thread();
  void advance_host(double time);
  // Throws if a test has asked for this call to fail.
  void maybe_fail(Fault fault);

  std::array<Device, kMostDevices> devices;
  Heap pinned;
  std::deque<Stream> streams;  // By slot.
  std::map<const std::byte*, std::shared_ptr<Block>> blocks;
  // What any host thread has seen finish. Threads are taken to tell each other.
  VectorClock known;
  Observer* observer = nullptr;
  CopyQueue copies{known, observer};
  Counters counters;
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

// Zero until the simulator is enabled.
std::atomic<int>& device_count();
// Resolves -1 to the current device, and throws if there is no such device.
c10::DeviceIndex checked_index(c10::DeviceIndex device);
bool in_bad_fork();
// What the checker has to do before each copy and cannot do under the lock.
std::atomic<void (*)()>& before_transfer();

}  // namespace ferry::sim
