#pragma once

#include <ATen/record_function.h>

#include <string>
#include <vector>

#include "core/runtime/worker.h"

namespace ferry::core {

// Whether torch.profiler is recording the calling thread.
bool is_being_profiled();

// Shows a background thread's operators and ranges in the profile of the thread that it works for.
//
// Note [Profiling another thread]
// Torch's profiler frees its event lists when it stops, without waiting for other threads:
//   background thread: enter an operator (keeps a pointer into a list)                 leave it (writes there)
//   owner's thread:                                                    stop, free lists
// So the background thread never joins the profile. It notes names and times, and the owner has them reported at a
// moment when it cannot be stopping the profiler.
class ProfileRelay {
 public:
  ProfileRelay() : wanted_(is_being_profiled()) {}
  ProfileRelay(const ProfileRelay&) = delete;
  ProfileRelay& operator=(const ProfileRelay&) = delete;
  ~ProfileRelay();

  // On the background thread: runs `work`, and notes its ranges if the owner was being profiled at its last `deliver`.
  void observe(c10::function_ref<void()> work);
  // On the owner's thread: adds the ranges noted so far to its profile.
  void deliver();

 private:
  struct Range {
    std::string name;
    at::RecordScope scope;
    int64_t start_us;
    int64_t end_us;
  };

  const ForkGuard fork_guard_;
  std::atomic<bool> wanted_;
  std::mutex mutex_;
  std::vector<Range> ranges_;
  // The profile puts each range on the row of the thread that reports it, so the owner must not report them itself.
  const std::shared_ptr<Worker> reporter_ = std::make_shared<Worker>(Worker::Settings{"ferry-profile"});
};

}  // namespace ferry::core
