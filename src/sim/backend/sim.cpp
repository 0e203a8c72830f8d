#include "ferry/sim.h"

#include <ATen/Context.h>

#include <cmath>

#include "sim/backend/backend.h"
#include "sim/model/heap.h"
#include "sim/model/streams.h"

namespace ferry::sim {
namespace {

void register_backend() {
  c10::register_privateuse1_backend("sim");
  register_guard();
  register_allocators();
  register_hooks();
  torch::Library& aten = new_library("aten", c10::DispatchKey::PrivateUse1);
  register_tensor_basics(aten);
  register_copies(aten);
  register_composites(aten, new_library("aten", c10::DispatchKey::AutogradPrivateUse1));
  register_fallback(aten);
  register_sparse();
  register_autocast();
  register_collectives(c10::DispatchKey::PrivateUse1);
  at::globalContext().lazyInitDevice(kSim);
}

void check_duration(const char* name, double ms) {
  TORCH_CHECK_VALUE(std::isfinite(ms) && ms >= 0, name, " must be a finite number of milliseconds, 0 or more, but is ",
                    ms);
}

// Locks a machine that has been enabled.
Locked enabled_machine() {
  checked_index(-1);
  return {};
}

}  // namespace

void enable(int devices) {
  TORCH_CHECK_VALUE(devices >= 1 && devices <= kMostDevices, "devices must be from 1 to ", kMostDevices, ", but is ",
                    devices);
  TORCH_CHECK(front_end().type == kSim,
              "Cannot enable sim: this process runs under --cuda, where the simulated devices are named cuda. "
              "Use those, or leave out --cuda.");
  if (devices <= device_count()) return;
  static std::mutex enabling;
  const std::lock_guard lock(enabling);
  const int existing = device_count();
  if (devices <= existing) return;
  TORCH_CHECK(existing > 0 || !(c10::is_privateuse1_backend_registered() || at::isPrivateUse1HooksRegistered()),
              "Cannot enable sim: torch has room for one custom back end, and '", c10::get_privateuse1_backend(),
              "' has taken it");
  TORCH_CHECK(!autograd_has_started(), existing == 0 ? "Cannot enable sim" : "Cannot add sim devices",
              " after backward() has run, because autograd counts the devices only once. Call "
              "ferry.sim.enable(devices=",
              devices, ") at the start of the program.");
  if (existing == 0) register_backend();
  device_count() = devices;
}

void set_memory_limit(std::optional<size_t> nbytes, std::optional<c10::DeviceIndex> device) {
  const Locked machine = enabled_machine();
  for (int index = 0; index < kMostDevices; ++index) {
    if (!device || checked_index(*device) == index)
      machine->devices[index].heap.limit = nbytes.value_or(kDefaultMemory);
  }
}

void set_pinned_limit(std::optional<size_t> nbytes) { enabled_machine()->pinned.limit = nbytes.value_or(SIZE_MAX); }

std::vector<c10::DeviceIndex> contexts() {
  const Locked machine = enabled_machine();
  std::vector<c10::DeviceIndex> found;
  for (int index = 0; index < kMostDevices; ++index) {
    if (machine->devices[index].has_context) found.push_back(static_cast<c10::DeviceIndex>(index));
  }
  return found;
}

Counters counters() {
  const Locked machine = enabled_machine();
  Counters result = machine->counters;
  result.host_waits = this_thread().waits;
  for (const Device& device : machine->devices) {
    result.device_allocs += device.heap.stats.num_device_alloc;
    result.device_bytes += static_cast<int64_t>(reserved_bytes(device.heap));
  }
  result.pinned_allocs = machine->pinned.stats.num_device_alloc;
  result.pinned_bytes = static_cast<int64_t>(reserved_bytes(machine->pinned));
  return result;
}

Costs costs() { return enabled_machine()->costs; }

void configure(const Costs& costs) {
  TORCH_CHECK_VALUE(costs.bandwidth > 0, "bandwidth must be a positive number of bytes a second, but is ",
                    costs.bandwidth);
  check_duration("latency", costs.latency);
  check_duration("operator_cost", costs.operator_cost);
  enabled_machine()->costs = costs;
}

void work(double ms, std::optional<c10::Device> device) {
  check_duration("ms", ms);
  if (device && device->is_cpu()) {
    const Locked machine = enabled_machine();
    machine->advance_host(machine->clocked_thread().time + ms);
    return;
  }
  TORCH_CHECK_VALUE(!device || device->type() == front_end().type, "work runs on ", front_end().name,
                    " or the CPU, not on ", *device);
  launch(current_stream(device ? device->index() : c10::DeviceIndex{-1}), "work", {}, ms);
}

double now() { return enabled_machine()->clocked_thread().time; }

}  // namespace ferry::sim
