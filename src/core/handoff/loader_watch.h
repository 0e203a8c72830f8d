#pragma once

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

}  // namespace ferry::core
