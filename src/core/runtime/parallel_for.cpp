#include "core/runtime/parallel_for.h"

#include <c10/core/thread_pool.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <thread>
#include <utility>

#include "core/runtime/process.h"

namespace ferry::core {
namespace {

constexpr int kMostHelpers = 3;  // four threads fill memory about as fast as a link drains it

// Long enough for another thread's last task and the driver calls between two blocks of a large tensor. Without a spin,
// the caller and its helpers would sleep and be woken for each block.
constexpr std::chrono::microseconds kLongestSpin{200};

void spin_until(c10::function_ref<bool()> is_over) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestSpin;
  while (!is_over() && std::chrono::steady_clock::now() < deadline) {
  }
}

// The processors of the machine, or of the container's quota, divided among the ranks that `torchrun` has started here.
int processors_per_rank() {
  int64_t processors = sysconf(_SC_NPROCESSORS_ONLN);
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period) processors = std::min(processors, quota / period);
  const char* ranks = std::getenv("LOCAL_WORLD_SIZE");
  return static_cast<int>(processors / std::max(ranks == nullptr ? 1 : std::strtol(ranks, nullptr, 10), 1L));
}

// A helper thread may start long after the caller has returned. No index is left then, so it never calls `work`.
struct ParallelLoop {
  ParallelLoop(size_t count, c10::function_ref<void(size_t)> work) : count(count), work(work), unfinished(count) {}

  void take_part() {
    for (size_t index = next++; index < count; index = next++) {
      work(index);
      if (--unfinished == 0) unfinished.notify_one();
    }
  }

  const size_t count;
  const c10::function_ref<void(size_t)> work;
  std::atomic<size_t> next{0};
  std::atomic<uint32_t> unfinished;
};

// A helper that has finished a loop stays awake for a moment, and joins the next one without being woken.
class Helpers {
 public:
  void call(int count, const std::shared_ptr<ParallelLoop>& loop) {
    const std::scoped_lock lock(mutex_);
    newest_ = loop;
    ++calls_;
    for (; awake_ < count; ++awake_) threads_.run([this] { help(); });
  }

 private:
  void help() {
    uint64_t answered = 0;
    while (const std::shared_ptr<ParallelLoop> loop = next_loop(answered)) loop->take_part();
  }

  // Null unless there is a call after the `answered` one, now or soon.
  std::shared_ptr<ParallelLoop> next_loop(uint64_t& answered) {
    spin_until([&] {
      if (calls_ != answered) return true;
      std::this_thread::yield();  // the caller or a loader's worker may be waiting for this core
      return false;
    });
    const std::scoped_lock lock(mutex_);
    if (std::exchange(answered, calls_) != calls_) return newest_;
    --awake_;
    return nullptr;
  }

  std::mutex mutex_;
  std::shared_ptr<ParallelLoop> newest_;
  std::atomic<uint64_t> calls_{0};
  int awake_ = 0;
  c10::ThreadPool threads_{kMostHelpers};
};

}  // namespace

int parallel_threads() {
  static const int share_of_machine = processors_per_rank();
  cpu_set_t allowed;
  const int bound_to = sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : share_of_machine;
  return std::clamp(std::min(bound_to, share_of_machine), 1, kMostHelpers + 1);
}

void parallel_for(size_t count, c10::function_ref<void(size_t)> work) {
  const auto shared = std::make_shared<ParallelLoop>(count, work);
  const int wanted = std::min(parallel_threads() - 1, static_cast<int>(count / 4));
  try {
    if (wanted > 0) per_process<Helpers>().call(wanted, shared);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): without threads, the caller does it all
  }
  shared->take_part();
  spin_until([&] { return shared->unfinished == 0; });
  for (uint32_t left = shared->unfinished; left > 0; left = shared->unfinished) shared->unfinished.wait(left);
}

}  // namespace ferry::core
