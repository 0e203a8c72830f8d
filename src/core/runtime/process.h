// What background threads need from the process: a way to start, and rules for fork and exit.
#pragma once

#include <exception>
#include <functional>
#include <memory>

namespace ferry::core {

// Note [Fork]
// A child inherits the memory of its parent's threads but not the threads: a mutex may stay locked for ever, and a
// queue is never served. So whatever has a lock remembers its process. In another one its methods throw, and its
// destructor leaks it.
class ForkGuard {
 public:
  ForkGuard();
  bool in_own_process() const;
  void require_own_process(const char* what) const;

 private:
  unsigned forks_;
};

// Keeps `owned` for ever.
void leak(std::shared_ptr<void> owned);

// Background work that has to come to rest before the process may exit.
class Task {
 public:
  // Stages run in this order, since readers and writers both feed the copiers.
  enum class Stage { Readers, Writers, Copiers };

  virtual ~Task() = default;
  virtual void finish_work() = 0;
};

void finish_at_exit(Task::Stage stage, std::weak_ptr<Task> task);

// Waits until the tasks of `stage` are at rest.
void finish_work(Task::Stage stage);

// Settles every task, once. Afterwards no work is left to a thread, so none calls the driver while it unloads.
void begin_exit();
bool is_exiting();

// How a language run time takes part in the threads that call user code.
struct ThreadHost {
  void (*enter)(const std::function<void()>& body);  // runs the thread's whole life
  void (*report)(const std::exception_ptr& error);   // shows an error that no caller is left to receive
};

ThreadHost& thread_host();

// Runs `body` on a new, detached background thread.
void start_thread(const char* name, std::function<void()> body);

}  // namespace ferry::core
