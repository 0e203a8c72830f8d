#pragma once

#include "core/device/lane.h"

namespace ferry::core {

// A point in a stream. The c10::Event inside is borrowed from the lane. One that was never recorded counts as complete.
//
// Note [Stray contexts]
// Recording or destroying an event sets the thread's device back afterwards, which creates a context on device 0 if
// that is where the thread was. So events are touched only under a guard for their own device, and never destroyed.
class Event {
 public:
  Event() = default;
  Event(Event&& other) noexcept = default;
  Event& operator=(Event&& other) noexcept;
  ~Event();

  // Marks the end of the work that is queued on `stream`, which belongs to `lane`'s device.
  void record(Lane& lane, c10::Stream stream);
  bool was_recorded() const { return event_ != nullptr; }
  bool query() const;
  // The host waits. A background thread sleeps meanwhile, and leaves its core to others.
  void synchronize() const;
  // Makes later work on `stream`, which belongs to the same device, wait for the event. The host does not wait.
  void block(c10::Stream stream) const;

 private:
  Lane* lane_ = nullptr;
  std::unique_ptr<c10::Event> event_;
};

// The host waits for all that is queued on the caller's stream of `lane`'s device.
void wait_for_queued_work(Lane& lane);

}  // namespace ferry::core
