// A simulated accelerator, `sim:N`, with CUDA's ordering rules and a virtual clock. Everything here is thread-safe.
#pragma once

#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace ferry::sim {

// Registers the simulator as torch's PrivateUse1 back end, for the life of the process, with at least `devices`
// devices. Throws if another back end has that place, or if it would add a device after the first backward pass.
void enable(int devices = 2);

// Past its limit an allocation releases the cache, tries again and then throws c10::OutOfMemoryError.
// No `nbytes` restores the default, and no `device` means every device.
void set_memory_limit(std::optional<size_t> nbytes, std::optional<c10::DeviceIndex> device = std::nullopt);
void set_pinned_limit(std::optional<size_t> nbytes);

// The devices on which CUDA would have created a context by now.
std::vector<c10::DeviceIndex> contexts();

// Totals since the start of the process, except where noted.
struct Counters {
  int64_t h2d = 0;
  int64_t d2h = 0;
  int64_t d2d = 0;          // Between two devices. A copy within one is a kernel.
  int64_t bytes = 0;        // Moved by those three.
  int64_t pageable = 0;     // Copies from or to host memory that is not pinned.
  int64_t side_copies = 0;  // Copies on another stream than the default one.
  int64_t kernels = 0;
  int64_t host_waits = 0;  // Of the calling thread.
  int64_t stream_waits = 0;
  int64_t set_device = 0;     // Changes of a thread's current device.
  int64_t device_allocs = 0;  // Allocations that the cache could not serve.
  int64_t pinned_allocs = 0;
  int64_t device_bytes = 0;  // Held now, the cache included.
  int64_t pinned_bytes = 0;
};
Counters counters();

// What the virtual clock charges.
struct Costs {
  double bandwidth = 16e9;       // Bytes per second, on each link.
  double latency = 0.01;         // Milliseconds per copy.
  double operator_cost = 0.005;  // Milliseconds per kernel.
};
Costs costs();
void configure(const Costs& costs);

// Queues a kernel of `ms` virtual milliseconds on the current stream of `device`, by default the current device.
// The host does not wait. With the CPU as `device`, the calling thread spends that time itself.
void work(double ms, std::optional<c10::Device> device = std::nullopt);

// The calling thread's virtual time in milliseconds.
double now();

}  // namespace ferry::sim
