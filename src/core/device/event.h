#pragma once

#include "core/device/lane.h"

namespace ferry::core {

// A point in a stream, on an event borrowed from the lane. A event that was never set counts as reached.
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

  // Moves the event to the end of the work queued on `stream`, one of `lane`'s device.
  void record(Lane& lane, c10::Stream stream);
  bool was_recorded() const { return event_ != nullptr; }
  bool query() const;
  // The host waits.
  void synchronize() const;
  // Later work on `stream`, one of the same device, waits. The host does not.
  void block(c10::Stream stream) const;

 private:
  Lane* lane_ = nullptr;
  std::unique_ptr<c10::Event> event_;
};

// The host waits for all that is queued on the caller's stream of `lane`'s device.
void wait_for_queued_work(Lane& lane);

}  // namespace ferry::core
