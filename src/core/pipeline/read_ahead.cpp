#include "core/pipeline/read_ahead.h"

#include <c10/util/Exception.h>

namespace ferry::core {
namespace {

// A source that is stuck, on an empty queue for one, must not keep the process from exiting.
constexpr std::chrono::seconds kPatienceAtExit{5};

thread_local const ReadAhead* served_here = nullptr;

}  // namespace

std::shared_ptr<ReadAhead> ReadAhead::start(std::unique_ptr<Source> source, c10::Device target, size_t depth,
                                            bool threaded) {
  auto self = std::make_shared<ReadAhead>();
  self->source_ = std::move(source);
  self->depth_ = depth;
  self->threaded_ = threaded && !is_exiting();
  if (!self->threaded_) return self;

  self->running_ = true;
  start_thread("ferry-prefetch", [self, context = ThreadContext(target)] {
    served_here = self.get();
    thread_host().enter([&] { context.run([&] { self->serve(); }); });
    const std::scoped_lock lock(self->mutex_);
    self->running_ = false;
    self->changed_.notify_all();
  });
  finish_at_exit(Stage::Readers, self);
  return self;
}

void ReadAhead::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopped_ || exhausted_ || batches_.size() < depth_; });
    if (stopped_ || exhausted_) break;
    fetch(lock);
  }
  const std::unique_ptr<Source> source = std::move(source_);
  lock.unlock();
}

// Batches, sources and errors may take a language's lock when they die, so none dies under `mutex_`.
void ReadAhead::fetch(std::unique_lock<std::mutex>& lock) {
  fetching_ = true;
  pulling_since_ = Clock::now();
  const auto end_pull = [this] {
    pulled_for_ = source_time(Clock::now());
    pulling_since_.reset();
  };
  std::unique_ptr<Batch> batch;
  std::exception_ptr error;
  bool interrupted = false;
  lock.unlock();
  try {
    std::unique_ptr<Batch> pulled = source_->pull();
    lock.lock();
    end_pull();
    const bool wanted = !stopped_;
    lock.unlock();
    if (pulled && wanted) pulled->send();
    batch = std::move(pulled);
  } catch (const Interrupt& interrupt) {
    error = interrupt.cause;
    interrupted = !threaded_;
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  end_pull();
  fetching_ = false;
  exhausted_ = !batch;
  changed_.notify_all();
  if (interrupted) {
    lock.unlock();
    std::rethrow_exception(error);
  }
  if (stopped_) {
    lock.unlock();
    batch.reset();
    error = nullptr;
    lock.lock();
  } else if (batch) {
    batches_.push_back(std::move(batch));
  } else {
    error_ = std::move(error);
  }
}

ReadAhead::Clock::duration ReadAhead::source_time(Clock::time_point now) const {
  return pulled_for_ + (pulling_since_ ? now - *pulling_since_ : Clock::duration{});
}

bool ReadAhead::wait_until(Clock::time_point deadline) {
  fork_guard.require_own_process("This prefetch");
  std::unique_lock lock(mutex_);
  const auto has_answer = [this] { return stopped_ || exhausted_ || !batches_.empty(); };
  if (threaded_ && has_answer()) return true;

  const Clock::time_point begin = Clock::now();
  const Clock::duration source_before = source_time(begin);
  while (!threaded_ && !fetching_ && !stopped_ && !exhausted_ && batches_.size() <= depth_) fetch(lock);
  const bool answered = changed_.wait_until(lock, deadline, has_answer);
  const Clock::time_point end = Clock::now();
  const Clock::duration for_source = source_time(end) - source_before;
  waits_.source += for_source;
  waits_.copy += end - begin - for_source;
  return answered;
}

std::unique_ptr<ReadAhead::Batch> ReadAhead::take() {
  std::unique_lock lock(mutex_);
  while (batches_.empty() && !stopped_ && !exhausted_) {  // another consumer came first
    lock.unlock();
    wait_until(Clock::time_point::max());
    lock.lock();
  }
  if (batches_.empty()) {
    const std::exception_ptr error = std::exchange(error_, nullptr);
    lock.unlock();
    if (error) std::rethrow_exception(error);
    return nullptr;
  }
  std::unique_ptr<Batch> batch = std::move(batches_.front());
  batches_.pop_front();
  changed_.notify_all();
  return batch;
}

void ReadAhead::stop() {
  if (!fork_guard.in_own_process()) return;
  std::unique_lock lock(mutex_);
  stopped_ = true;
  const auto batches = std::exchange(batches_, {});
  const auto error = std::exchange(error_, nullptr);
  const std::unique_ptr<Source> source = threaded_ || fetching_ ? nullptr : std::move(source_);
  changed_.notify_all();
  lock.unlock();
}

bool ReadAhead::wait_for_end(Clock::time_point deadline) {
  if (!fork_guard.in_own_process() || served_here == this) return true;
  std::unique_lock lock(mutex_);
  return changed_.wait_until(lock, deadline, [this] { return !running_; });
}

ReadAhead::Waits ReadAhead::waits() {
  fork_guard.require_own_process("This prefetch");
  const std::scoped_lock lock(mutex_);
  return waits_;
}

void ReadAhead::finish_work() {
  stop();
  wait_for_end(Clock::now() + kPatienceAtExit);
}

}  // namespace ferry::core
