// What autograd's saved-tensor hooks do under `offload_activations`.
#pragma once

#include <ATen/core/DimVector.h>

#include "core/activations/saved_inputs.h"
#include "core/activations/scheduler.h"

namespace ferry::core {

// A tensor that autograd has saved. Of a large activation it keeps the shape, and the scheduler has the storage. Any
// other tensor is kept as it is. Make it, use it and destroy it without the GIL.
class SavedActivation {
 public:
  // With `may_leave` false, the tensor is kept whatever its size.
  SavedActivation(const at::Tensor& tensor, bool may_leave, ActivationBudget budget);
  SavedActivation(const SavedActivation&) = delete;
  SavedActivation& operator=(const SavedActivation&) = delete;
  ~SavedActivation();

  // The tensor, ready on the current stream. Throws if it has been changed in place, which autograd does not check
  // under hooks.
  at::Tensor unpack() const;

 private:
  c10::VariableVersion version_counter_;
  uint32_t saved_version_;
  caffe2::TypeMeta dtype_;
  at::Tensor kept_;

  ActivationScheduler* scheduler_ = nullptr;
  ActivationScheduler::SaveId id_ = 0;
  at::DimVector sizes_, strides_;
  int64_t offset_ = 0;
  bool is_conj_ = false, is_neg_ = false;
  std::shared_ptr<SavedInput> input_;
};

// While it lives, the schedulers learn on which streams this thread runs operators: Note [Streams of the forward].
class StreamWatch {
 public:
  StreamWatch();
  StreamWatch(const StreamWatch&) = delete;
  StreamWatch& operator=(const StreamWatch&) = delete;
  ~StreamWatch();

 private:
  uint64_t callback_;
};

// Brings each device's activations within their budget, once the forward has let go of its last tensors.
void end_offloaded_forward();

}  // namespace ferry::core
