#pragma once

#include "core/device/lane.h"

namespace ferry::core {

// A point in a stream, on an event borrowed from the lane. A marker that was never set counts as reached.
//
// Note [Stray contexts]
// Recording or destroying an event sets the thread's device back afterwards, which creates a context on device 0 if
// that is where the thread was. So events are touched only under a guard for their own device, and never destroyed.
class Marker {
 public:
  Marker() = default;
  Marker(Marker&& other) noexcept = default;
  Marker& operator=(Marker&& other) noexcept;
  ~Marker();

  // Moves the marker to the end of the work queued on `stream`, one of `lane`'s device.
  void set(Lane& lane, c10::Stream stream);
  bool is_set() const { return event_ != nullptr; }
  bool is_reached() const;
  // The host waits.
  void wait() const;
  // Later work on `stream`, one of the same device, waits. The host does not.
  void hold(c10::Stream stream) const;

 private:
  Lane* lane_ = nullptr;
  std::unique_ptr<c10::Event> event_;
};

// The host waits for all that is queued on the caller's stream of `lane`'s device.
void wait_for_queued_work(Lane& lane);

}  // namespace ferry::core
