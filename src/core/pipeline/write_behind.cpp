#include "core/pipeline/write_behind.h"

#include <c10/util/Exception.h>

namespace ferry::core {
namespace {

thread_local const WriteBehind* written_here = nullptr;

}  // namespace

bool WriteBehind::put_until(Clock::time_point deadline, const std::function<std::unique_ptr<Job>()>& start) {
  fork_guard.require_own_process("This sink");
  std::unique_lock lock(mutex_);
  TORCH_CHECK(pending_ < depth_ || written_here != this, "A sink's write cannot wait for room in that same sink.");
  if (!changed_.wait_until(lock, deadline, [this] { return closed_ || pending_ < depth_; })) return false;
  TORCH_CHECK(!closed_, "This sink is closed.");
  if (!started_) {
    start_thread("ferry-sink", [self = shared_from_this()] {
      written_here = self.get();
      thread_host().enter([&] { self->serve(); });
    });
    started_ = true;
    finish_at_exit(Stage::Writers, weak_from_this());
  }
  ++pending_;
  lock.unlock();

  std::unique_ptr<Job> job;
  try {
    job = start();
    lock.lock();
    TORCH_CHECK(!closed_, "This sink is closed.");  // meanwhile, by a call that has not waited for this job
  } catch (...) {
    if (!lock) lock.lock();
    --pending_;
    changed_.notify_all();
    lock.unlock();
    throw;
  }
  jobs_.emplace_back(std::move(job), ThreadContext());
  ++accepted_;
  changed_.notify_all();
  lock.unlock();
  if (is_exiting() && written_here != this) finish_work();
  return true;
}

// Jobs and errors may take a language's lock when they die, so none dies under `mutex_`.
void WriteBehind::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return !jobs_.empty() || (closed_ && pending_ == 0); });
    if (jobs_.empty()) return;
    auto next = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    try {
      next.second.run([&next] { next.first->write(); });
    } catch (...) {
      const std::scoped_lock relock(mutex_);
      if (failure_.error) {
        ++failure_.later;
      } else {
        failure_.error = std::current_exception();
      }
    }
    next.first.reset();
    lock.lock();
    if (abandoned_) {
      lock.unlock();
      report_failure();
      lock.lock();
    }
    --pending_;
    ++written_;
    changed_.notify_all();
  }
}

uint64_t WriteBehind::accepted() {
  fork_guard.require_own_process("This sink");
  const std::scoped_lock lock(mutex_);
  return accepted_;
}

bool WriteBehind::flush_until(Clock::time_point deadline, uint64_t jobs) {
  TORCH_CHECK(written_here != this, "A sink's write cannot flush or close that same sink.");
  std::unique_lock lock(mutex_);
  return changed_.wait_until(lock, deadline, [this, jobs] { return written_ >= jobs; });
}

void WriteBehind::close() {
  fork_guard.require_own_process("This sink");
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

void WriteBehind::abandon() {
  if (!fork_guard.in_own_process()) return;
  {
    const std::scoped_lock lock(mutex_);
    closed_ = abandoned_ = true;
    changed_.notify_all();
  }
  report_failure();
}

WriteBehind::Failure WriteBehind::take_failure() {
  fork_guard.require_own_process("This sink");
  const std::scoped_lock lock(mutex_);
  return std::exchange(failure_, {});
}

void WriteBehind::report_failure() {
  if (const Failure failure = take_failure(); failure.error) thread_host().report(failure.error);
}

void WriteBehind::finish_work() {
  if (written_here == this) return;
  flush_until(Clock::time_point::max(), accepted());
  // Before exit proper, the owner may still come for the failure.
  if (is_exiting()) report_failure();
}

}  // namespace ferry::core
