#include "timeline.h"

#include <algorithm>

namespace standin {
namespace {

constexpr int kMostRefusals = 5;
// A wait for another thread's stall gives up after this long, so that a test fails instead of hanging.
constexpr std::chrono::seconds kPatience{5};

// Returns the stall that keeps `goal` from passing, or null once it has passed.
std::shared_ptr<Stall> run_until(Moment goal) {
  while (!goal.has_passed()) {
    Stream& stream = *goal.stream;
    const Step& step = stream.pending.front();
    if (const auto* work = std::get_if<Work>(&step)) {
      (*work)();
    } else if (const auto* awaited = std::get_if<Moment>(&step)) {
      if (auto stall = run_until(*awaited)) return stall;
    } else if (const auto& stall = std::get<std::shared_ptr<Stall>>(step); !stall->has_ended()) {
      return stall;
    }
    stream.pending.pop_front();
    ++stream.finished;
  }
  return nullptr;
}

}  // namespace

bool Moment::has_passed() const { return stream == nullptr || stream->finished >= steps; }

Stream& Timeline::add_stream(int device, bool is_default) {
  Stream& stream = streams_.emplace_back();
  stream.device = device;
  stream.is_default = is_default;
  return stream;
}

void Timeline::queue(Stream& stream, Step step) {
  stream.pending.push_back(std::move(step));
  if (schedule != Schedule::Late) run_until(stream.end());
}

bool Timeline::poll(Watch& watch) {
  if (watch.moment.has_passed()) return true;
  if (schedule == Schedule::Late && watch.refusals++ < kMostRefusals) return false;
  watch.refusals = 0;
  return run_until(watch.moment) == nullptr;
}

void Timeline::wait(Moment moment, std::unique_lock<std::mutex>& lock) {
  while (const std::shared_ptr<Stall> stall = run_until(moment)) {
    if (stall->owner != std::this_thread::get_id()) {
      const Clock::time_point deadline = stall->owner ? Clock::now() + kPatience : stall->ends;
      stall_ended_.wait_until(lock, deadline, [&stall] { return stall->has_ended(); });
    }
    end_stall(*stall);
  }
}

void Timeline::wait_for_device(int device, std::unique_lock<std::mutex>& lock) {
  const size_t count = streams_.size();  // other threads may add streams during a wait
  for (size_t index = 0; index < count; ++index) {
    if (device == kEveryDevice || device == streams_[index].device) wait(streams_[index].end(), lock);
  }
}

void Timeline::end_stall(Stall& stall) {
  stall.ends = std::min(stall.ends, Clock::now());
  stall_ended_.notify_all();
  if (schedule == Schedule::Late) return;
  for (Stream& stream : streams_) run_until(stream.end());
}

}  // namespace standin
