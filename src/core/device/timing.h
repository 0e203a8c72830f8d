// Times on a device's own clock. Nothing here makes the host or a stream wait.
#pragma once

#include <deque>

#include "core/device/event.h"

namespace ferry::core {

// The moment at which a stream reaches the end of the work that it has queued now.
class TimedEvent {
 public:
  TimedEvent(Lane& lane, c10::Stream stream);
  TimedEvent(TimedEvent&&) noexcept = default;
  TimedEvent& operator=(TimedEvent&&) = delete;
  ~TimedEvent();

  bool has_passed() const;
  // Both have passed.
  double seconds_until(const TimedEvent& later) const;

 private:
  Lane* lane_;
  std::unique_ptr<c10::Event> event_;
};

// Adds up how long streams have stood still for uploads. Any thread may use it.
class StreamWaits {
 public:
  // While it lives, `block_for_upload` on this thread adds to `waits`.
  class Scope {
   public:
    explicit Scope(StreamWaits& waits);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    StreamWaits* outer_;
  };

  // Of the waits that have ended.
  double seconds();

 private:
  friend void block_for_upload(Lane& lane, const Event& arrived, c10::Stream stream);
  void collect(size_t left_pending);

  std::mutex mutex_;
  std::deque<std::pair<TimedEvent, TimedEvent>> pending_;
  double seconds_ = 0;
};

// Does `arrived.block(stream)`.
void block_for_upload(Lane& lane, const Event& arrived, c10::Stream stream);

}  // namespace ferry::core
