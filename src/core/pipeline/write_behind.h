#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "core/device/thread_context.h"
#include "core/runtime/process.h"

namespace ferry::core {

// Runs writes in order on a thread of its own, with a bound on how many are pending. A write that fails does not stop
// the later ones. The owner calls `close` or `abandon` before it lets go.
class WriteBehind final : public Task, public std::enable_shared_from_this<WriteBehind> {
 public:
  using Clock = std::chrono::steady_clock;

  struct Job {
    virtual ~Job() = default;
    virtual void write() = 0;
  };

  // The first failure since the last one was taken, and how many followed it.
  struct Failure {
    std::exception_ptr error;
    size_t later = 0;
  };

  explicit WriteBehind(size_t depth) : depth_(depth) {}

  // Waits for room, then accepts the job that `start` returns. It runs under the caller's grad and inference modes.
  // False, with `start` not called, at the deadline. Once the process is exiting, this also waits for the write.
  bool put_until(Clock::time_point deadline, const std::function<std::unique_ptr<Job>()>& start);

  // How many jobs have been accepted so far.
  uint64_t accepted();
  // True once the first `jobs` are written. Later ones do not count, or a busy producer would starve the caller.
  bool flush_until(Clock::time_point deadline, uint64_t jobs);

  // Accepts no more. The thread ends after the pending writes.
  void close();
  // Closes, and leaves failures to the thread host to report.
  void abandon();

  Failure take_failure();
  const ForkGuard fork_guard;

  void finish_work() override;

 private:
  void serve();
  void report_failure();

  const size_t depth_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<std::unique_ptr<Job>, ThreadContext>> jobs_;
  size_t pending_ = 0;  // being started, queued or being written
  uint64_t accepted_ = 0;
  uint64_t written_ = 0;
  Failure failure_;
  bool started_ = false;
  bool closed_ = false;
  bool abandoned_ = false;
};

}  // namespace ferry::core
