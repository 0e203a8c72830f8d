#pragma once

#include "core/offload/call_order.h"
#include "core/offload/loan.h"

namespace ferry::core {

// Copies units of weights into slots on one device, ahead of the calls that need them. A call borrows its units with
// `lend` and returns them with `give_back`. Any thread may do so, on any stream. On a device without a lane, each loan
// is a plain copy.
class WeightScheduler {
 public:
  // The caller must `write` every weight that is not on disk before `open`.
  WeightScheduler(c10::Device device, std::span<const UnitSpec> units, WeightReader reader,
                  size_t slab_bytes = kLargestSlab);
  WeightScheduler(const WeightScheduler&) = delete;
  WeightScheduler& operator=(const WeightScheduler&) = delete;
  // In a forked child, the owner must leak the scheduler instead: see Note [Fork].
  ~WeightScheduler();

  // Allocates the slots, once and before the first loan.
  void open(size_t slot_bytes);
  // Frees the slots, and waits until nothing reads the store. Weights can still be read.
  void close();

  // Returns the weights of `units`, ordered on the caller's stream and valid for as long as they are referenced. The
  // host waits only for staging and for other threads' loans. If this thread's own loans fill the slots, the weights
  // get extra memory. Only a loan `in_forward` is recorded in the call order and starts loading the next units.
  std::vector<at::Tensor> lend(std::span<const size_t> units, bool in_forward, WeightLoan& loan);
  // Lets the slots be refilled after the work that the loan's stream has queued. Drop the tensors first: see Note
  // [Escaped weights].
  void give_back(WeightLoan loan, bool run_ahead);
  // Ends an outermost call. After a `whole` forward, the first units of the next are loaded. A load that failed is
  // reported if its unit is needed in the forward that started it, and is tried again in a later one.
  void end_forward(bool whole);

  at::Tensor read(size_t unit, size_t weight);
  // Replaces a weight with a CPU tensor. The host waits for the loads in flight.
  void write(size_t unit, size_t weight, const at::Tensor& values);
  // The host waits for the loads in flight.
  void wait_for_loads();
  // Makes the next loan of the unit load it again.
  void invalidate(size_t unit);
  // After `close`, frees the host memory of the units before `unit`.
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
  std::vector<WeightLoan> overdue_;         // given back, but their escaped weights found no memory yet
};

}  // namespace ferry::core
