// Devices, streams and events, as c10 sees them.
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/headeronly/version.h>

#include <algorithm>

#include "sim/backend/backend.h"
#include "sim/model/streams.h"

namespace ferry::sim {
namespace {

class SimGuard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kSim; }
  c10::DeviceIndex deviceCount() const noexcept override { return static_cast<c10::DeviceIndex>(device_count()); }
  c10::Device getDevice() const override { return {kSim, this_thread().device}; }

  void setDevice(c10::Device device) const override {
    const c10::DeviceIndex index = checked_index(device.index());
    const Locked machine;
    machine->create_context(index);
    machine->counters.set_device += std::exchange(this_thread().device, index) != index;
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.index() >= 0 && device.index() < device_count()) this_thread().device = device.index();
  }

  c10::Stream getStream(c10::Device device) const override {
    return make_stream(device, this_thread().streams[checked_index(device.index())]);
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return make_stream(device, 0); }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    return getNewStream(device, high_priority ? -1 : 0);
  }

  c10::Stream getNewStream(c10::Device device, int priority) const override {
    const c10::DeviceIndex index = checked_index(device.index());
    const int pool = -std::clamp(priority, 1 - kPriorities, 0);
    const Locked machine;
    machine->create_context(index);
    int& next = machine->devices[index].next_stream[pool];
    return make_stream(device, 1 + pool * kStreamsPerPool + std::exchange(next, (next + 1) % kStreamsPerPool));
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    this_thread().streams[previous.device_index()] = stream.id();
    return previous;
  }

  bool queryStream(const c10::Stream& stream) const override {
    const Locked machine;
    return poll_stream(*machine, machine->stream(stream));
  }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 12
  // The default of torch 2.12 raises.
  bool isStreamCapturing(const c10::Stream& /*stream*/) const override { return false; }
#endif

  void synchronizeStream(const c10::Stream& stream) const override {
    Locked machine;
    synchronize_stream(machine, machine->stream(stream));
  }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    device = checked_index(device);
    Locked machine;
    machine->create_context(device);
    synchronize_device(machine, device);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device,
              c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(device == -1 || device == stream.device_index(), "An event of sim:", +device,
                " cannot be recorded on a stream of ", stream.device());
    const Locked machine;
    Stream& state = machine->stream(stream);
    machine->create_context(state.device);
    machine->create_context(this_thread().device);
    ++machine->event_records;
    if (*event == nullptr) *event = new Event;
    as_event(*event) = {stamp_of(*machine, state)};
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (event == nullptr) return;
    const Locked machine;
    machine->stream(stream).tail.join(as_event(event).stamp);
    ++machine->counters.stream_waits;
  }

  bool queryEvent(void* event) const override { return event == nullptr || poll(*Locked(), as_event(event)); }

  void synchronizeEvent(void* event) const override {
    if (event == nullptr) return;
    Locked machine;
    wait(machine, Stamp(as_event(event).stamp));  // A copy, as the event may be recorded again during the wait.
  }

  double elapsedTime(void* first, void* second, c10::DeviceIndex /*device*/) const override {
    const Locked machine;
    return as_event(second).stamp.time - as_event(first).stamp.time;
  }

  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    if (!in_bad_fork()) delete static_cast<Event*>(event);
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const c10::Stream& stream) const override {
    device_allocator()->recordStream(pointer, stream);
  }

 private:
  static Event& as_event(void* event) { return *static_cast<Event*>(event); }
  static c10::Stream make_stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kSim, checked_index(device.index())}, id);
  }
};

}  // namespace

void register_guard() { c10::impl::DeviceGuardImplRegistrar(kSim, new SimGuard); }

}  // namespace ferry::sim
