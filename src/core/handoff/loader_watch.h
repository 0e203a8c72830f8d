// Observes what a DataLoader does, through the hooks of torch's profiler. It changes nothing.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

namespace ferry::core {

// Notes whether a DataLoader with workers takes a step on this thread while it lives, whatever iterators lie between.
class LoaderWatch {
 public:
  LoaderWatch();
  LoaderWatch(const LoaderWatch&) = delete;
  LoaderWatch& operator=(const LoaderWatch&) = delete;
  ~LoaderWatch();

  bool saw_step() const { return saw_step_; }

 private:
  bool saw_step_ = false;
  LoaderWatch* const outer_;
  const at::CallbackHandle callback_;
};

// If this is a loader's pin thread, calls `pinned` from now on with each tensor that it pins, and with the copy.
void watch_pin_memory_thread(void (*pinned)(const at::Tensor&, const at::Tensor&));

}  // namespace ferry::core
