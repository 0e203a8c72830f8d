#include "core/device/event.h"

#include <thread>

#include "core/runtime/counters.h"
#include "core/runtime/language.h"

namespace ferry::core {
namespace {

constexpr int kPollsBeforeSleeping = 16;
constexpr std::chrono::microseconds kLongestSleep{1000};

// `Event::synchronize` spins on CUDA. Each sleep is an eighth of the wait so far, which bounds the delay that it adds.
void sleep_until_complete(const c10::Event& event) {
  const Clock::time_point begin = Clock::now();
  for (int polls = 1; !event.query(); polls += polls < kPollsBeforeSleeping ? 1 : 0) {
    if (polls < kPollsBeforeSleeping) continue;
    std::this_thread::sleep_for(std::min<Clock::duration>((Clock::now() - begin) / 8, kLongestSleep));
  }
}

}  // namespace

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
  if (is_background_thread()) return sleep_until_complete(*event_);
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
