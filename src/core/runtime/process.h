// The process as background threads meet it: fork and exit.
#pragma once

#include <atomic>
#include <memory>
#include <utility>

namespace ferry::core {

// Note [Fork]
// A child inherits the memory of its parent's threads but not the threads: a mutex may stay locked for ever, and a
// queue is never served. So an object with a lock remembers the process that made it. In any other process its methods
// throw, and its owner leaks it.
class ForkGuard {
 public:
  ForkGuard();
  bool in_own_process() const;
  // Throws an error about `what`, such as "This sink", in a forked child.
  void require_own_process(const char* what) const;

 private:
  unsigned generation_;
};

// The process's one `T`, made on first use and never destroyed. A forked child makes its own: Note [Fork].
template <class T>
T& per_process() {
  struct Instance {
    ForkGuard fork_guard;
    T value;
  };
  static std::atomic<Instance*> current{nullptr};
  Instance* known = current.load();
  if (known != nullptr && known->fork_guard.in_own_process()) return known->value;
  auto fresh = std::make_unique<Instance>();
  return (current.compare_exchange_strong(known, fresh.get()) ? fresh.release() : known)->value;
}

// Keeps `owned` for ever.
void leak(std::shared_ptr<void> owned);

// A pointer for the owner of `object`, which its thread shares. Dropping the last copy calls `release` on the object,
// or leaks it in a forked child.
template <class T>
std::shared_ptr<T> owner_of(const std::shared_ptr<T>& object, void (T::*release)()) {
  return {object.get(), [shared = object, release](T*) mutable {
            if (!shared->fork_guard.in_own_process()) return leak(std::move(shared));
            (*std::exchange(shared, nullptr).*release)();
          }};
}

// Background work that has to finish before the process may exit.
class Task {
 public:
  // Stages finish in this order, since readers and writers both give work to the copiers.
  enum class Stage { Readers, Writers, Copiers };

  virtual ~Task() = default;
  virtual void finish_work() = 0;
};

void finish_at_exit(Task::Stage stage, std::weak_ptr<Task> task);

// Calls `finish_work` on each task of `stage`.
void finish_stage(Task::Stage stage);

// Finishes every stage, once. Afterwards no work is left to a thread, so none calls the driver while it unloads.
void begin_exit();
bool is_exiting();

}  // namespace ferry::core
