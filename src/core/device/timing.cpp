#include "core/device/timing.h"

#include <unordered_map>

namespace ferry::core {
namespace {

// Polling older waits finds them ended, and so costs one call each.
constexpr size_t kWaitsLeftPending = 32;
// A host that is further ahead than this times no more waits until the device catches up.
constexpr size_t kMostPendingWaits = 4096;

// Note [Stray contexts]: events are never destroyed.
struct SpareTimedEvents {
  std::mutex mutex;
  std::unordered_map<const Lane*, std::vector<std::unique_ptr<c10::Event>>> of_lane;
};

// Newer releases of torch have renamed it.
template <typename Flag = c10::EventFlag>
constexpr Flag timing_flag() {
  if constexpr (requires { Flag::TIMING; }) {
    return Flag::TIMING;
  } else {
    return Flag::BACKEND_DEFAULT;
  }
}

thread_local StreamWaits* current_waits = nullptr;

}  // namespace

TimedEvent::TimedEvent(Lane& lane, c10::Stream stream) : lane_(&lane) {
  auto& spares = per_process<SpareTimedEvents>();
  {
    const std::scoped_lock lock(spares.mutex);
    if (auto& own = spares.of_lane[&lane]; !own.empty()) {
      event_ = std::move(own.back());
      own.pop_back();
    }
  }
  if (!event_) event_ = std::make_unique<c10::Event>(lane.device.type(), timing_flag());
  const LaneGuard guard(lane);
  event_->record(stream);
}

TimedEvent::~TimedEvent() {
  if (!event_) return;
  auto& spares = per_process<SpareTimedEvents>();
  const std::scoped_lock lock(spares.mutex);
  spares.of_lane[lane_].push_back(std::move(event_));
}

bool TimedEvent::has_passed() const {
  if (!lane_->is_usable() || lane_->is_capturing()) return false;
  const LaneGuard guard(*lane_);
  return event_->query();
}

double TimedEvent::seconds_until(const TimedEvent& later) const {
  const LaneGuard guard(*lane_);
  return event_->elapsedTime(*later.event_) / 1e3;
}

StreamWaits::Scope::Scope(StreamWaits& waits) : outer_(std::exchange(current_waits, &waits)) {}

StreamWaits::Scope::~Scope() { current_waits = outer_; }

void StreamWaits::collect(size_t left_pending) {
  for (; pending_.size() > left_pending && pending_.front().second.has_passed(); pending_.pop_front()) {
    seconds_ += pending_.front().first.seconds_until(pending_.front().second);
  }
}

double StreamWaits::seconds() {
  const std::scoped_lock lock(mutex_);
  collect(0);
  return seconds_;
}

void block_for_upload(Lane& lane, const Event& arrived, c10::Stream stream) {
  StreamWaits* waits = current_waits;
  if (waits == nullptr || !arrived.was_recorded() || lane.is_capturing()) return arrived.block(stream);
  const std::scoped_lock lock(waits->mutex_);
  waits->collect(kWaitsLeftPending);
  if (waits->pending_.size() >= kMostPendingWaits) return arrived.block(stream);
  TimedEvent before(lane, stream);
  arrived.block(stream);
  waits->pending_.emplace_back(std::move(before), TimedEvent(lane, stream));
}

}  // namespace ferry::core
