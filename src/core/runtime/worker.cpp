#include "core/runtime/worker.h"

#include <c10/core/impl/VirtualGuardImpl.h>

namespace ferry::core {

void Worker::submit(std::function<void()> job) {
  const std::scoped_lock lock(mutex_);
  if (!started_) {
    start_thread("ferry-copy", [self = shared_from_this()] { self->serve(); });
    started_ = true;
    finish_at_exit(Stage::Copiers, weak_from_this());
  }
  jobs_.push_back(std::move(job));
  ++unfinished_;
  changed_.notify_all();
}

void Worker::finish_work() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return unfinished_ == 0; });
}

void Worker::serve() {
  const c10::impl::VirtualGuardImpl backend(device_.type());
  bool bound = false;
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return !jobs_.empty(); });
    auto job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    if (!std::exchange(bound, true)) backend.uncheckedSetDevice(device_);
    job();
    job = nullptr;
    lock.lock();
    --unfinished_;
    changed_.notify_all();
  }
}

}  // namespace ferry::core
