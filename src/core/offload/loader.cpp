#include "core/offload/loader.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "core/runtime/counters.h"
#include "core/runtime/language.h"
#include "core/runtime/profiler_scope.h"

namespace ferry::core {
namespace {

// A reader that is stuck must not keep the process from exiting.
constexpr std::chrono::seconds kPatienceWithReader{5};

thread_local const UnitLoader* loader_of_this_thread = nullptr;

}  // namespace

void UnitLoader::submit(std::shared_ptr<UnitLoad> load) {
  std::unique_lock lock(mutex_);
  if (!running_ && !stopped_ && store_->needs_staging() && !is_exiting()) {
    language().start_thread("ferry-offload", [self = shared_from_this()] {
      loader_of_this_thread = self.get();
      c10::impl::VirtualGuardImpl(self->lane_.device.type()).uncheckedSetDevice(self->lane_.device);
      mark_background_thread();
      self->serve();
    });
    running_ = true;
    finish_at_exit(Stage::Readers, weak_from_this());
  }
  if (running_) {
    waiting_.push_back(std::move(load));
    changed_.notify_all();
    return;
  }
  lock.unlock();
  queue(*load);
  lock.lock();
  load->queued = true;
}

void UnitLoader::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopped_ || !waiting_.empty(); });
    if (waiting_.empty()) break;
    std::shared_ptr<UnitLoad> load = waiting_.front();
    lock.unlock();
    queue(*load);
    lock.lock();
    load->queued = true;
    waiting_.pop_front();
    changed_.notify_all();
    lock.unlock();
    load.reset();  // its error may take a language's lock when it dies
    lock.lock();
  }
  running_ = false;
  changed_.notify_all();
}

// Even an unwanted load waits for the earlier readers, because later loads into the same memory rely on that.
void UnitLoader::queue(UnitLoad& load) const {
  const Arena memory = std::move(load.memory);
  try {
    const ProfilerScope scope("ferry::load_weights");
    const c10::StreamGuard guard(lane_.weight_stream);
    for (const Event& reader : std::exchange(load.readers, {})) reader.block(lane_.weight_stream);
    if (load.unwanted) return;
    store_->send(load.unit, {*memory, lane_.keys, load.offset});
    load.arrived.record(lane_, lane_.weight_stream);
  } catch (...) {
    load.error = std::current_exception();
  }
}

void UnitLoader::wait_for(const UnitLoad& load) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return load.queued; });
}

void UnitLoader::drain() {
  {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return waiting_.empty(); });
  }
  Event end;
  end.record(lane_, lane_.weight_stream);
  end.synchronize();
}

void UnitLoader::finish_work() {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
  if (loader_of_this_thread != this) changed_.wait_for(lock, kPatienceWithReader, [this] { return !running_; });
}

}  // namespace ferry::core
