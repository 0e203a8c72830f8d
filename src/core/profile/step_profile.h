// Says where the time of a loop's steps goes, from torch's profiler callbacks and timed events. It adds no wait.
//
// Note [What a step waits for]
// The host runs ahead of the device, so its own time for loading may cost nothing. So each change of what the host is
// doing puts a mark on the loop's stream, and the time between two marks, on the device's clock, goes to what the host
// did there. Inside the model a mark comes every millisecond. If the stream is idle then, the device has been waiting
// for the host. Otherwise it has been computing.
//
// A simulator's clock ignores the host. There the device's times are added to the host's own, less its operators.
//
// Note [Rare steps]
// Only a sample of the steps has its operators observed. That would miss a rare long step, such as one that saves a
// checkpoint, or count it many times. So every step is marked where it begins, ends and leaves its source, and one that
// is far longer than the others stands for itself alone. Unless it was observed, its time is the source's or the
// host's.
#pragma once

#include <ATen/record_function.h>

#include <array>
#include <atomic>
#include <functional>
#include <thread>

#include "core/device/timing.h"
#include "core/runtime/language.h"

namespace ferry::core {

// Seconds, over `steps`.
struct StepTimes {
  size_t steps = 0;
  double source = 0;
  double copies = 0;
  double weights = 0;  // copies too, of an offloaded model
  double compute = 0;
  double host = 0;
  size_t plain_bytes = 0;  // of `Tensor.to` and its like, between the host and a device
};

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
  void set_in_source(bool is_inside);
  // The steps that the device has finished since the last call: those of the warm-up, and the others.
  std::array<StepTimes, 2> take();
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
    StepTimes times{};
    bool is_warm_up = false;
    double length = 0;  // in seconds; on a simulator it includes the host's time in operators
  };
  // Of the steps so far.
  struct Lengths {
    bool add_and_is_rare(double length);

    double count = 0;
    double sum = 0;
    double last = 0;
  };

  static std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& function);
  static void after(const at::RecordFunction& function, at::ObserverContext* context);
  std::unique_ptr<Operator> enter(const at::RecordFunction& function);
  void leave(const Operator& ended);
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
  std::array<StepTimes, 2> totals_;
  Lengths lengths_;
};

}  // namespace ferry::core
