#include "core/device/event.h"

#include "core/runtime/counters.h"

namespace ferry::core {

Event& Event::operator=(Event&& other) noexcept {
  std::swap(lane_, other.lane_);
  std::swap(event_, other.event_);
  return *this;
}

Event::~Event() {
  if (!event_) return;
  if (!lane_->fork_guard_.in_own_process()) {
    [[maybe_unused]] const c10::Event* leaked = event_.release();  // Note [Fork]
    return;
  }
  const std::scoped_lock lock(lane_->mutex_);
  lane_->spare_events_.push_back(std::move(event_));
}

void Event::record(Lane& lane, c10::Stream stream) {
  if (lane_ != &lane || !event_) {
    *this = Event();
    lane_ = &lane;
    const std::scoped_lock lock(lane.mutex_);
    if (lane.spare_events_.empty()) {
      event_ = std::make_unique<c10::Event>(lane.device.type());
    } else {
      event_ = std::move(lane.spare_events_.back());
      lane.spare_events_.pop_back();
    }
  }
  const LaneGuard guard(lane);
  event_->record(stream);
}

bool Event::query() const {
  if (!event_) return true;
  const LaneGuard guard(*lane_);
  return event_->query();
}

void Event::synchronize() const {
  if (!event_) return;
  const LaneGuard guard(*lane_);
  count_host_wait();
  event_->synchronize();
}

void Event::block(c10::Stream stream) const {
  if (!event_) return;
  const LaneGuard guard(*lane_);
  event_->block(stream);
}

void wait_for_queued_work(Lane& lane) {
  Event end;
  end.record(lane, lane.current_stream());
  end.synchronize();
}

}  // namespace ferry::core
