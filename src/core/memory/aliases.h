#pragma once

#include <c10/util/SmallVector.h>

#include "core/memory/tensors.h"

namespace ferry::core {

// A list of one-dimensional tensors over raw memory, as the arguments of one copy operator. Make it and use it under
// c10::InferenceMode. Each thread reuses the tensors: without that, an upload of hundreds takes 6 to 8% more host time.
class Aliases {
 public:
  Aliases(c10::DispatchKeySet keys, size_t expected) : keys_(keys) { tensors_.reserve(expected); }
  Aliases(const Aliases&) = delete;
  Aliases& operator=(const Aliases&) = delete;
  ~Aliases() { clear(); }

  at::Tensor& add(const Place& place, size_t bytes, caffe2::TypeMeta dtype);
  at::TensorList list() const { return tensors_; }
  void clear();

 private:
  c10::DispatchKeySet keys_;
  c10::SmallVector<at::Tensor, 4> tensors_;
};

}  // namespace ferry::core
