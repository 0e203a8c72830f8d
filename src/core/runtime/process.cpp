#include "core/runtime/process.h"

#include <c10/util/Exception.h>
#include <pthread.h>

#include <cstdlib>
#include <mutex>
#include <vector>

namespace ferry::core {
namespace {

struct TaskList {
  std::mutex mutex;
  std::vector<std::pair<Task::Stage, std::weak_ptr<Task>>> tasks;
  std::vector<std::shared_ptr<void>> leaked;
};

std::atomic<bool> exiting{false};

// How many forks lie between this process and the first one that asked.
unsigned generation() {
  static std::atomic<unsigned> count{0};
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++count; });
  return count.load(std::memory_order_relaxed);
}

}  // namespace

ForkGuard::ForkGuard() : generation_(generation()) {}

bool ForkGuard::in_own_process() const { return generation_ == generation(); }

void ForkGuard::require_own_process(const char* what) const {
  TORCH_CHECK(in_own_process(), what,
              " was started before this process was forked and cannot be used in it. Use the 'spawn' start method, or "
              "move tensors in the parent process only.");
}

void leak(std::shared_ptr<void> owned) {
  auto& list = per_process<TaskList>();
  const std::scoped_lock lock(list.mutex);
  list.leaked.push_back(std::move(owned));
}

void finish_at_exit(Task::Stage stage, std::weak_ptr<Task> task) {
  // Exit handlers run last in, first out, and ours must run before the driver's. So each stage registers one with its
  // first task: the copiers' first task always comes after the driver was loaded.
  static std::atomic<unsigned> handled{0};
  const unsigned bit = 1U << static_cast<unsigned>(stage);
  if ((handled.fetch_or(bit) & bit) == 0) std::atexit(begin_exit);

  auto& list = per_process<TaskList>();
  const std::scoped_lock lock(list.mutex);
  std::erase_if(list.tasks, [](const auto& entry) { return entry.second.expired(); });
  list.tasks.emplace_back(stage, std::move(task));
}

void finish_stage(Task::Stage stage) {
  auto& list = per_process<TaskList>();
  // A write may put into another sink that has been finished already, so writers take one round per link of a chain.
  for (size_t round = 0, rounds = 1; round < rounds; ++round) {
    std::unique_lock lock(list.mutex);
    auto tasks = list.tasks;
    lock.unlock();
    std::erase_if(tasks, [stage](const auto& entry) { return entry.first != stage; });
    if (stage == Task::Stage::Writers) rounds = std::max(rounds, tasks.size() + 1);
    for (const auto& entry : tasks) {
      if (const auto task = entry.second.lock()) task->finish_work();
    }
  }
}

void begin_exit() {
  if (exiting.exchange(true)) return;
  for (const auto stage : {Task::Stage::Readers, Task::Stage::Writers, Task::Stage::Copiers}) finish_stage(stage);
}

bool is_exiting() { return exiting; }

}  // namespace ferry::core
