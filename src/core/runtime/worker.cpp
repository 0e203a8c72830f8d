#include "core/runtime/worker.h"

#include <c10/util/thread_name.h>
#include <pthread.h>

#include <thread>

#include "core/runtime/counters.h"
#include "core/runtime/private_torch.h"

namespace ferry::core {
namespace {

// A thread that polls uses less than one part in so many of a core.
constexpr int kIdleRatio = 20;

thread_local const Worker* current_worker = nullptr;

}  // namespace

void Worker::start() {
  if (started_) return;
  auto body = [self = shared_from_this()] { self->serve(); };
  if (settings_.runs_user_code) {
    language().start_thread(settings_.name, std::move(body));
  } else {
    std::thread(std::move(body)).detach();
  }
  started_ = true;
}

uint64_t Worker::submit(std::function<void()> job) {
  start();
  const std::scoped_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  changed_.notify_all();
  return ++submitted_;
}

uint64_t Worker::submitted() {
  const std::scoped_lock lock(mutex_);
  return submitted_;
}

bool Worker::wait_for(uint64_t jobs, Clock::time_point deadline) {
  const auto wait = [&](Clock::time_point soon) {
    std::unique_lock lock(mutex_);
    return changed_.wait_until(lock, soon, [&] { return finished_ >= jobs; });
  };
  return wait_interruptibly(wait, deadline);
}

void Worker::wait_unless_stuck(Clock::duration patience) {
  const uint64_t jobs = submitted();
  for (Clock::duration used = processor_time(); !wait_for(jobs, Clock::now() + patience);) {
    const Clock::duration before = std::exchange(used, processor_time());
    if (used - before < patience / kIdleRatio) return;
  }
}

Clock::duration Worker::processor_time() {
  const std::scoped_lock lock(mutex_);
  timespec time{};
  if (processor_clock_) clock_gettime(*processor_clock_, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

void Worker::stop() {
  const std::scoped_lock lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
}

bool Worker::is_current_thread() const { return current_worker == this; }

void Worker::serve() {
  std::unique_lock lock(mutex_);
  if (std::exchange(has_thread_, true)) return;  // two callers ran `start` at once
  current_worker = this;
  pthread_getcpuclockid(pthread_self(), &processor_clock_.emplace());
  c10::setThreadName(settings_.name);
  mark_background_thread();
  while (true) {
    changed_.wait(lock, [this] { return stopped_ || !jobs_.empty(); });
    if (jobs_.empty()) break;
    auto job = std::move(jobs_.front());
    jobs_.pop_front();
    const bool is_first = finished_ == 0;
    lock.unlock();
    if (is_first && settings_.device) backend_of(settings_.device->type()).uncheckedSetDevice(*settings_.device);
    job();
    job = nullptr;  // what it holds may take the language's lock when it dies
    lock.lock();
    ++finished_;
    changed_.notify_all();
  }
  current_worker = nullptr;
}

}  // namespace ferry::core
