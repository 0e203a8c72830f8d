#pragma once

#include "core/offload/call_order.h"
#include "core/offload/loan.h"

namespace ferry::core {

// Streams units of weights through slots on one device, ahead of the calls that need them. Any thread may use it, on
// any stream. On a device without a lane, each loan is a plain copy.
class WeightScheduler {
 public:
  // Every weight that is not on disk is to be written before the first loan.
  WeightScheduler(c10::Device device, std::span<const UnitSpec> units, WeightReader reader,
                  size_t slab_bytes = kLargestSlab);
  WeightScheduler(const WeightScheduler&) = delete;
  WeightScheduler& operator=(const WeightScheduler&) = delete;
  // Not in a forked child, where the owner leaks it: see Note [Fork].
  ~WeightScheduler();

  // Allocates the slots, once and before the first loan.
  void open(size_t slot_bytes);
  // Frees the slots, and waits until nothing reads the store. Weights can still be read.
  void close();

  // The weights of `units` in turn, ordered on the caller's stream and valid for as long as they are referenced. The
  // host waits only for staging and for other threads' loans. If this thread's own loans leave no room, the weights
  // get memory beside the slots. Unless `in_forward`, the call teaches nothing and starts no other load.
  std::vector<at::Tensor> lend(std::span<const size_t> units, bool in_forward, WeightLoan& loan);
  // Lets the slots be refilled after the work that the loan's stream has queued. Drop the tensors first: see Note
  // [Escaped weights].
  void give_back(WeightLoan loan, bool run_ahead);
  // Ends an outermost call. If it was a `whole` forward, the next is loaded ahead. A load that ran ahead and failed is
  // reported to the call that needs it if that is in the same forward, and tried again otherwise.
  void end_forward(bool whole);

  at::Tensor read(size_t unit, size_t weight);
  // Replaces a weight with a CPU tensor. The host waits for the loads in flight.
  void write(size_t unit, size_t weight, const at::Tensor& values);
  // The host waits for the loads in flight.
  void drain();
  // Has the next loan of the unit load it again.
  void invalidate(size_t unit);
  // After `close`, frees the host memory of earlier units.
  void discard_before(size_t unit);

  const ForkGuard fork_guard;

 private:
  using Lock = std::unique_lock<std::mutex>;

  Lock lock();
  std::vector<at::Tensor> copy_plainly(std::span<const size_t> units) const;
  void borrow(Lock& lock, std::span<const size_t> units, WeightLoan& loan);
  bool try_borrow(std::span<const size_t> units, bool may_overflow, WeightLoan& loan);
  bool await_loads(Lock& lock, WeightLoan& loan);
  void release(WeightLoan& loan);
  bool try_finish(WeightLoan& loan);
  void start_load(WeightSlot& slot);
  void load_ahead();
  Arena allocate_slots(size_t bytes) const;

  const c10::Device device_;
  Lane* const lane_;
  const std::shared_ptr<WeightStore> store_;
  const std::shared_ptr<UnitLoader> loader_;

  std::mutex mutex_;
  std::condition_variable released_;
  std::optional<SlotTable> table_;
  CallOrder order_;
  uint64_t forward_ = 0;
  std::vector<std::thread::id> borrowers_;  // one for each open loan
  std::vector<WeightLoan> overdue_;         // given back, but there was no memory for their escaped weights
};

}  // namespace ferry::core
