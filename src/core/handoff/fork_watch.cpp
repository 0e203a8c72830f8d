// A child is seen through a page of System V shared memory that it inherits, since the kernel counts who has that page
// attached. A process id would miss the child's own children, and a descriptor may be closed by a child that lives on.
#include "core/handoff/fork_watch.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <vector>

#include "core/runtime/process.h"

namespace ferry::core {
namespace {

struct Child {
  unsigned fork;
  int page_id;
  void* page;  // null if none could be had

  bool has_ended() const {
    shmid_ds status{};
    return page != nullptr && shmctl(page_id, IPC_STAT, &status) == 0 && status.shm_nattch == 1;
  }
};

struct Children {
  void forget_those_that_ended() {
    std::erase_if(alive, [](const Child& child) { return child.has_ended() && shmdt(child.page) == 0; });
  }

  std::mutex mutex;  // is held across a fork
  std::vector<Child> alive;
};

std::atomic<unsigned> forks_so_far{0};
std::atomic<size_t> fork_watches{0};

void before_fork() {
  auto& children = per_process<Children>();
  children.mutex.lock();
  const unsigned fork = forks_so_far++;
  children.forget_those_that_ended();
  if (fork_watches == 0) return;
  const int id = shmget(IPC_PRIVATE, getpagesize(), 0600);
  void* page = id < 0 ? MAP_FAILED : shmat(id, nullptr, SHM_RDONLY);
  if (id >= 0) shmctl(id, IPC_RMID, nullptr);  // it goes when the last process detaches it
  children.alive.push_back({fork, id, page == MAP_FAILED ? nullptr : page});
}

void after_fork_in_parent() {
  auto& children = per_process<Children>();
  const std::scoped_lock lock(std::adopt_lock, children.mutex);
  if (children.alive.empty() || children.alive.back().page == nullptr) return;
  madvise(children.alive.back().page, getpagesize(), MADV_DONTFORK);
}

}  // namespace

ForkWatch::ForkWatch() {
  // The state comes first: making it may register a handler, which a running handler must not do.
  [[maybe_unused]] static const int registered =
      (per_process<Children>(), pthread_atfork(before_fork, after_fork_in_parent, nullptr));
  ++fork_watches;
  first_ = forks_so_far;
}

ForkWatch::~ForkWatch() { --fork_watches; }

Forks ForkWatch::forks() const { return {first_, forks_so_far}; }

bool children_have_ended(Forks forks) {
  auto& children = per_process<Children>();
  const std::scoped_lock lock(children.mutex);
  children.forget_those_that_ended();
  return std::ranges::none_of(
      children.alive, [forks](const Child& child) { return forks.first <= child.fork && child.fork < forks.end; });
}

}  // namespace ferry::core
