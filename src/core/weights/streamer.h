#pragma once

#include "core/weights/scheduler.h"

namespace ferry::core {

// A model's streamed weights as the calling thread sees them. It knows the thread's open loans, and writes what a
// borrower has changed back to the store. A loan opens and closes within one call, so no error can leave it open.
class WeightStreamer {
 public:
  WeightStreamer(c10::Device device, StoreSpec spec) : scheduler(device, std::move(spec)) {}

  // Runs `body` as an outermost call of the model. A `whole` forward shows the scheduler the order of the blocks.
  void run_forward(bool whole, c10::function_ref<void()> body);
  // Whether this thread is inside `run_forward`.
  bool is_running() const;

  // Runs `body` with the weights of `units` lent to this thread, which may be autograd's. An `exposed` loan hands real
  // tensors to the model's code. In any other that code sees placeholders, and only their operations get real tensors.
  void with_weights(std::span<const size_t> units, bool exposed, c10::function_ref<void(WeightLoan&)> body);
  bool has_lent(std::span<const size_t> units) const;
  // Null unless the weight is lent to this thread, and with `exposed_only`, by an exposed loan.
  LoanedWeight* find(size_t weight, bool exposed_only = false) const;
  // Whether `tensor` views a weight of this thread's innermost loan.
  bool is_view(const at::Tensor& tensor) const;

  // As the scheduler's, but right for a weight that is lent to this thread too.
  at::Tensor read(size_t weight);
  void write(size_t weight, const at::Tensor& values);
  void replace(size_t weight, const at::Tensor& values);
  void cast(size_t weight, at::ScalarType dtype);

  WeightScheduler scheduler;

 private:
  void write_back(WeightLoan& loan, bool exposed);
};

}  // namespace ferry::core
