#pragma once

#include <c10/core/Device.h>

#include <condition_variable>
#include <ctime>
#include <deque>
#include <mutex>
#include <optional>

#include "core/runtime/language.h"
#include "core/runtime/process.h"

namespace ferry::core {

// A background thread that runs jobs in order. It starts with its first job and lives until `stop`. Its owner passes
// it, or a task that waits for it, to `finish_at_exit`.
class Worker final : public Task, public std::enable_shared_from_this<Worker> {
 public:
  struct Settings {
    const char* name;
    std::optional<c10::Device> device{};  // becomes the thread's current device
    bool runs_user_code = false;          // the language starts the thread, which takes its lock: see LanguageHooks
  };

  explicit Worker(Settings settings) : settings_(settings) {}

  // Starts the thread if there is none yet. Call it before taking a mutex under which `submit` will be called.
  void start();
  // Queues a job, which must not throw, and returns how many have been submitted with it. Not after `stop`.
  uint64_t submit(std::function<void()> job);
  uint64_t submitted();
  // True once the first `jobs` have run and been destroyed. Ctrl-C interrupts the wait.
  bool wait_for(uint64_t jobs, Clock::time_point deadline = kNoDeadline);
  // Waits for the jobs submitted so far, but gives up once the thread has been all but idle for `patience`.
  void wait_unless_stuck(Clock::duration patience);
  // Ends the thread after the jobs that are queued.
  void stop();
  bool is_current_thread() const;

  // Waits for the jobs submitted so far.
  void finish_work() override { wait_for(submitted()); }

 private:
  void serve();
  Clock::duration processor_time();

  const Settings settings_;
  std::atomic<bool> started_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  uint64_t submitted_ = 0;
  uint64_t finished_ = 0;
  std::optional<clockid_t> processor_clock_;  // of the thread
  bool has_thread_ = false;
  bool stopped_ = false;
};

}  // namespace ferry::core
