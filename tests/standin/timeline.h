// Streams, and the rules by which their queued steps run. The caller holds the runtime's lock.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <variant>

namespace standin {

using Clock = std::chrono::steady_clock;

// In the order of SCHEDULES in standin.py.
enum class Schedule : int { Late, Eager, HostOnly };

struct Stream;

// The moment at which `stream` has finished its first `steps` steps. Without a stream, one that has passed.
struct Moment {
  Stream* stream = nullptr;
  uint64_t steps = 0;

  bool has_passed() const;
};

// Stands for a long kernel: its stream gets no further until it ends.
struct Stall {
  Clock::time_point ends = Clock::time_point::max();
  std::optional<std::thread::id> owner;  // the thread that will end it, if it has no set length

  bool has_ended() const { return Clock::now() >= ends; }
};

using Work = std::function<void()>;
using Step = std::variant<Work, Moment, std::shared_ptr<Stall>>;

// What the host can ask about: an event, or the end of a stream.
struct Watch {
  Moment moment;
  int refusals = 0;
};

struct Stream {
  int device = 0;
  bool is_default = false;
  uint64_t finished = 0;
  std::deque<Step> pending;
  Watch watch;

  Moment end() { return {this, finished + pending.size()}; }
};

class Timeline {
 public:
  static constexpr int kEveryDevice = -1;

  Stream& add_stream(int device, bool is_default);
  void queue(Stream& stream, Step step);

  // Whether the moment has passed. Late work runs after a few refusals, or a loop that polls would never end.
  bool poll(Watch& watch);
  // Runs what `moment` depends on and nothing else. Lets go of `lock` while it is held up by a stall.
  void wait(Moment moment, std::unique_lock<std::mutex>& lock);
  void wait_for_device(int device, std::unique_lock<std::mutex>& lock);

  void end_stall(Stall& stall);

  Schedule schedule = Schedule::Late;

 private:
  std::deque<Stream> streams_;
  std::condition_variable stall_ended_;
};

}  // namespace standin
