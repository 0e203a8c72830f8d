#include "core/runtime/process.h"

#include <c10/util/Exception.h>
#include <c10/util/thread_name.h>
#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>

#include "core/runtime/counters.h"

namespace ferry::core {
namespace {

struct TaskList {
  std::mutex mutex;
  std::vector<std::pair<Task::Stage, std::weak_ptr<Task>>> tasks;
  std::vector<std::shared_ptr<void>> leaked;
};

struct Process {
  std::atomic<unsigned> forks{0};
  std::atomic<bool> exiting{false};
  TaskList* list = new TaskList;
  TaskList* inherited = nullptr;
};

Process& process() {
  static Process* const instance = [] {
    pthread_atfork(nullptr, nullptr, [] {
      Process& child = process();
      ++child.forks;
      child.inherited = std::exchange(child.list, new TaskList);
    });
    return new Process;
  }();
  return *instance;
}

void print_error(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& caught) {
    std::fprintf(stderr, "ferry: a background write failed: %s\n", caught.what());
  } catch (...) {
    std::fputs("ferry: a background write failed\n", stderr);
  }
}

}  // namespace

ForkGuard::ForkGuard() : forks_(process().forks) {}

bool ForkGuard::in_own_process() const { return forks_ == process().forks.load(std::memory_order_relaxed); }

void ForkGuard::require_own_process(const char* what) const {
  TORCH_CHECK(in_own_process(), what,
              " was started before this process was forked and cannot be used in it. Use the 'spawn' start method, or "
              "move tensors in the parent process only.");
}

void leak(std::shared_ptr<void> owned) {
  TaskList& list = *process().list;
  const std::scoped_lock lock(list.mutex);
  list.leaked.push_back(std::move(owned));
}

void finish_at_exit(Task::Stage stage, std::weak_ptr<Task> task) {
  // Handlers run last in, first out, so this one precedes those of a driver that was loaded before the stage's first
  // task. The copiers' first task always follows the driver.
  static std::atomic<unsigned> handled{0};
  const unsigned bit = 1U << static_cast<unsigned>(stage);
  if ((handled.fetch_or(bit) & bit) == 0) std::atexit(begin_exit);

  TaskList& list = *process().list;
  const std::scoped_lock lock(list.mutex);
  std::erase_if(list.tasks, [](const auto& entry) { return entry.second.expired(); });
  list.tasks.emplace_back(stage, std::move(task));
}

void finish_work(Task::Stage stage) {
  TaskList& list = *process().list;
  std::unique_lock lock(list.mutex);
  const auto tasks = list.tasks;
  lock.unlock();
  for (const auto& [its_stage, weak] : tasks) {
    if (its_stage != stage) continue;
    if (const auto task = weak.lock()) task->finish_work();
  }
}

void begin_exit() {
  if (process().exiting.exchange(true)) return;
  for (const auto stage : {Task::Stage::Readers, Task::Stage::Writers, Task::Stage::Copiers}) finish_work(stage);
}

bool is_exiting() { return process().exiting; }

ThreadHost& thread_host() {
  static ThreadHost host{[](const std::function<void()>& body) { body(); }, print_error};
  return host;
}

void start_thread(const char* name, std::function<void()> body) {
  std::thread([name, body = std::move(body)] {
    c10::setThreadName(name);
    mark_background_thread();
    body();
  }).detach();
}

}  // namespace ferry::core
