#include "core/runtime/parallel_for.h"

#include <c10/core/thread_pool.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <fstream>

#include "core/runtime/process.h"

namespace ferry::core {
namespace {

constexpr int kMostHelpers = 3;  // four threads fill memory about as fast as a link drains it

// Sleeping and being woken takes about this long. Without a spin, it would happen twice per block of a large tensor.
constexpr std::chrono::microseconds kLongestSpin{50};

std::atomic<uint64_t> calls_for_help{0};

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

struct Helpers {
  c10::ThreadPool threads{kMostHelpers};
};

// A helper thread may start long after the caller has returned. No index is left then, so it never calls `work`.
struct ParallelLoop {
  ParallelLoop(size_t count, c10::function_ref<void(size_t)> work) : count(count), work(work), unfinished(count) {}

  void take_part() {
    for (size_t index = next++; index < count; index = next++) {
      work(index);
      if (--unfinished == 0) unfinished.notify_one();
    }
  }

  // Spins briefly afterwards, because the next loop usually follows at once.
  void help_and_linger() {
    const uint64_t calls = calls_for_help;
    take_part();
    spin_until([calls] { return calls_for_help != calls; });
  }

  const size_t count;
  const c10::function_ref<void(size_t)> work;
  std::atomic<size_t> next{0};
  std::atomic<uint32_t> unfinished;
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
    for (int helper = 0; helper < wanted; ++helper)
      per_process<Helpers>().threads.run([shared] { shared->help_and_linger(); });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): without threads, the caller does it all
  }
  ++calls_for_help;
  shared->take_part();
  spin_until([&] { return shared->unfinished == 0; });
  for (uint32_t left = shared->unfinished; left > 0; left = shared->unfinished) shared->unfinished.wait(left);
}

}  // namespace ferry::core
