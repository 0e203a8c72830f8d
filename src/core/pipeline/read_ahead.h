#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "core/device/thread_context.h"
#include "core/runtime/process.h"

namespace ferry::core {

// One pass over a source of batches, with the copies of the next few under way.
class ReadAhead final : public Task, public std::enable_shared_from_this<ReadAhead> {
 public:
  using Clock = std::chrono::steady_clock;

  struct Batch {
    virtual ~Batch() = default;
    // Starts the copy. Afterwards the source may reuse its buffers.
    virtual void send() = 0;
  };

  struct Source {
    virtual ~Source() = default;
    // Null at the end.
    virtual std::unique_ptr<Batch> pull() = 0;
  };

  // Thrown by a source on the caller's thread for an error that must not wait for its turn, such as Ctrl-C.
  struct Interrupt : std::exception {
    explicit Interrupt(std::exception_ptr cause) : cause(std::move(cause)) {}

    std::exception_ptr cause;
  };

  // Where the consumer's time in `wait_until` went.
  struct Waits {
    Clock::duration source{};
    Clock::duration copy{};
  };

  // With `threaded`, the source is pulled, and at the end destroyed, on a new thread that has the caller's modes and
  // streams. Otherwise `wait_until` pulls it. The owner calls `stop` before it lets go.
  static std::shared_ptr<ReadAhead> start(std::unique_ptr<Source> source, c10::Device target, size_t depth,
                                          bool threaded);

  // True once `take` has an answer.
  bool wait_until(Clock::time_point deadline);
  // The next batch, or null at the end. The source's error is thrown in its place, and ends the epoch.
  std::unique_ptr<Batch> take();

  // Drops the batches in hand. The thread ends as soon as the source's `pull` returns.
  void stop();
  // True once the thread has let go of the source, and at once when called on that thread.
  bool wait_for_end(Clock::time_point deadline);

  Waits waits();
  const ForkGuard fork_guard;

  void finish_work() override;

 private:
  void serve();
  void fetch(std::unique_lock<std::mutex>& lock);
  Clock::duration source_time(Clock::time_point now) const;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<Source> source_;
  std::deque<std::unique_ptr<Batch>> batches_;
  std::exception_ptr error_;  // follows the last batch
  size_t depth_ = 0;
  bool threaded_ = false;
  bool fetching_ = false;
  bool exhausted_ = false;
  bool stopped_ = false;
  bool running_ = false;
  Waits waits_;
  Clock::duration pulled_for_{};
  std::optional<Clock::time_point> pulling_since_;
};

}  // namespace ferry::core
