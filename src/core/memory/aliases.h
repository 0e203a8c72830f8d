#pragma once

#include <c10/util/SmallVector.h>

#include "core/memory/tensors.h"

namespace ferry::core {

// Flat aliases that live for one operator call, under c10::InferenceMode. Each thread recycles them, because making and
// freeing two for each leaf would cost as much as the rest of the engine's work on it.
class Aliases {
 public:
  static constexpr size_t kMostSpares = 4096;  // about 1 MB

  Aliases(c10::DispatchKeySet keys, size_t expected);
  Aliases(const Aliases&) = delete;
  Aliases& operator=(const Aliases&) = delete;
  ~Aliases() { clear(); }

  at::Tensor& add(const Place& place, size_t bytes, caffe2::TypeMeta dtype);
  at::TensorList list() const { return tensors_; }
  void clear();

 private:
  std::vector<at::Tensor> own_spares_;
  std::vector<at::Tensor>& spares_;
  c10::SmallVector<at::Tensor, 4> tensors_;
};

}  // namespace ferry::core
