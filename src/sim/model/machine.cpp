#include "sim/model/machine.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include <new>

namespace ferry::sim {
namespace {

std::mutex machine_mutex;
std::atomic<bool> any_context{false};
std::atomic<bool> bad_fork{false};

// Fork does not wait for our lock, because a thread that holds another library's fork lock may be waiting for it too.
// The child may therefore inherit a half-changed machine, and must not touch it once a device has been used.
void after_fork_in_child() {
  new (&machine_mutex) std::mutex;
  bad_fork = any_context.load();
}

// Never destroyed, since tensors and threads may outlive static destructors.
Machine& the_machine() {
  TORCH_CHECK(!bad_fork,
              "Cannot use sim in a process that was forked after its parent had used it, as with CUDA. "
              "Use the 'spawn' start method, or keep the device out of DataLoader workers.");
  static Machine* const machine = [] {
    pthread_atfork(nullptr, nullptr, after_fork_in_child);
    auto* made = new Machine;
    made->pinned.limit = SIZE_MAX;
    return made;
  }();
  return *machine;
}

}  // namespace

Locked::Locked() : machine_(the_machine()), lock_(machine_mutex) {}

bool in_bad_fork() { return bad_fork; }

std::atomic<void (*)()>& before_transfer() {
  static std::atomic<void (*)()> hook{nullptr};
  return hook;
}

HostThread& this_thread() {
  static thread_local HostThread thread;
  return thread;
}

FrontEnd& front_end() {
  static FrontEnd chosen;
  return chosen;
}

Stream& current_stream(c10::DeviceIndex device) {
  const c10::Device checked(front_end().type, checked_index(device));
  return front_end().find_stream(c10::impl::getDeviceGuardImpl(checked.type())->getStream(checked));
}

std::atomic<bool>& host_only() {
  static std::atomic<bool> on{false};
  return on;
}

std::atomic<int>& device_count() {
  static std::atomic<int> count{0};
  return count;
}

c10::DeviceIndex checked_index(c10::DeviceIndex device) {
  const int count = device_count();
  TORCH_CHECK(count > 0, "The simulator is not enabled: call ferry.sim.enable() first");
  if (device == -1) return c10::impl::getDeviceGuardImpl(front_end().type)->getDevice().index();
  TORCH_CHECK(device >= 0 && device < count, "There is no device ", front_end().name, ":", +device,
              ": the simulator has ", count, ". Ask for more with ",
              front_end().type == kSim ? "ferry.sim.enable(devices=...)." : "--devices.");
  return device;
}

Stream& Machine::stream(c10::Stream stream) {
  TORCH_CHECK(stream.device_type() == kSim, "Expected a stream of sim, but got one of ", stream.device());
  TORCH_CHECK(stream.id() >= 0 && stream.id() < kStreamsPerDevice, "sim has no stream with the id ", stream.id());
  const c10::DeviceIndex device = checked_index(stream.device_index());
  Stream*& found = devices[device].streams[stream.id()];
  if (found == nullptr) found = &add_stream(device, stream.id());
  return *found;
}

Stream& Machine::add_stream(c10::DeviceIndex device, c10::StreamId id) {
  return streams.emplace_back(Stream{device, id, streams.size(), {}, {}, {}});
}

std::shared_ptr<MemoryBlock> Machine::find(const void* pointer) const {
  const auto* address = backing_address(pointer);
  const auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return nullptr;
  const auto& block = std::prev(after)->second;
  return address < block->data + block->capacity ? block : nullptr;
}

void Machine::create_context(c10::DeviceIndex device) {
  if (std::exchange(devices[device].has_context, true)) return;
  any_context = true;
  if (observer != nullptr) observer->context_created(device);
}

HostThread& Machine::clocked_thread() {
  HostThread& thread = this_thread();
  if (thread.number < 0) {
    thread.number = threads++;
    thread.time = latest_host_time;
  }
  return thread;
}

void Machine::advance_host(double time) {
  HostThread& thread = clocked_thread();
  thread.time = std::max(thread.time, time);
  latest_host_time = std::max(latest_host_time, time);
}

void Machine::maybe_fail(Fault fault) {
  const auto index = static_cast<size_t>(fault);
  if (calls_until_fault[index] == 0) return;
  if (--calls_until_fault[index] > 0) return;
  fault_fired[index] = true;
  TORCH_CHECK_WITH(OutOfMemoryError, fault == Fault::kCopy, "sim is out of memory: an injected fault");
  TORCH_CHECK(false, "A copy on sim failed: an injected fault");
}

}  // namespace ferry::sim
