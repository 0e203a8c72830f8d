// Says where the time of a loop's steps goes, from torch's profiler callbacks and timed events. It adds no wait.
//
// Note [What a step waits for]
// The host runs ahead of the device, so its own time for loading may cost nothing. So each change of what the host is
// doing puts a mark on the loop's stream, and the time between two marks, on the device's clock, goes to what the host
// did there. Inside the model a mark comes every millisecond. If the stream is idle then, the device has been waiting
// for the host. Otherwise it has been computing, as has any device that the host waits for. A step whose operators are
// not observed is marked only where it begins, leaves its source and ends.
//
// A simulator's clock ignores the host. There the device's times are added to the host's own, less its operators.
#pragma once

#include <ATen/record_function.h>

#include <array>
#include <atomic>
#include <functional>
#include <thread>

#include "core/device/timing.h"
#include "core/profile/step_estimate.h"
#include "core/runtime/language.h"

namespace ferry::core {

// There is one at a time. The thread that begins a step is the loop's. It and autograd's are watched.
class StepProfile {
 public:
  // Called after each operator that waited for the device, with its seconds, and whether it was an upload.
  using OnWait = std::function<void(double seconds, bool is_upload)>;

  explicit StepProfile(OnWait on_wait);
  StepProfile(const StepProfile&) = delete;
  StepProfile& operator=(const StepProfile&) = delete;
  ~StepProfile();

  // The first whose tensors the loop has used, in its latest step of the warm-up.
  std::optional<c10::Device> device();
  // The step stands for `weight` steps. With none its operators are not observed, and it costs next to nothing.
  void begin_step(size_t weight, bool is_simulated, bool is_warm_up);
  void end_step(bool counts);
  // The step has found its source at an end. It lasts until the next, and its time is shared among the other steps.
  void leave_epoch();
  // What the host does from now on, between its operators.
  enum class Activity : uint8_t { Other, Source, WaitingForDevice };
  void set_activity(Activity activity);
  // Whether the next step should be observed, since those that were do not stand for the rest.
  bool lacks_samples();
  // The steps that the device has finished: those of the warm-up, and the others.
  std::array<StepTimes, 2> totals();
  // Drops all steps so far.
  void forget();
  void close();

 private:
  class Operator;
  using Phase = double StepTimes::*;

  struct Mark {
    TimedEvent event;
    Phase phase;  // that ends here
  };
  struct Step {
    std::vector<Mark> marks{};
    StepTimes times{.steps = 1};
    size_t weight = 0;
    bool is_warm_up = false;
    double length = 0;  // in seconds; on a simulator it includes the host's time in operators
  };

  static std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& function);
  static void after(const at::RecordFunction& function, at::ObserverContext* context);
  std::unique_ptr<Operator> enter(const at::RecordFunction& function);
  void leave(const Operator& ended);
  Phase phase_of_copy(const at::Tensor& to, const at::Tensor& from) const;
  void switch_to(Phase next);
  void collect();

  const OnWait on_wait_;
  at::CallbackHandle callback_ = 0;

  std::atomic<std::thread::id> loop_thread_ = std::this_thread::get_id();

  std::recursive_mutex mutex_;  // the GIL may be taken under it, so other threads keep away
  std::optional<c10::Device> device_;
  bool is_choosing_device_ = true;
  bool is_simulated_ = false;
  Lane* lane_ = nullptr;
  std::optional<c10::Stream> stream_;  // set while a step is marked
  Step step_;
  Phase phase_ = &StepTimes::host;
  int open_phases_ = 0;          // of operators, on any thread
  Phase interrupted_ = nullptr;  // by those
  Clock::time_point phase_began_;
  Clock::duration in_operators_{};  // on the device, since then
  std::deque<Step> pending_;
  size_t pending_marks_ = 0;
  std::array<StepEstimate, 2> estimates_;
};

}  // namespace ferry::core
