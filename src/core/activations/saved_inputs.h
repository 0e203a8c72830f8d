// Without hooks, autograd keeps an operator's input as the very tensor, so its backward sees what is later assigned to
// that tensor's `data`. To give the same, such a tensor is held until the program has let go of it.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace ferry::core {

struct SavedInput;

// Null if the tensor is the output of the operator that is saving it.
std::shared_ptr<SavedInput> hold_if_input(const at::Tensor& tensor);

// The tensor if it has been given other data since, and otherwise an undefined one.
at::Tensor if_reassigned(const SavedInput& input);

// Drops the tensors that the program no longer holds, so that their storages can become idle. This may take the GIL.
void release_dropped_inputs(bool thoroughly);

}  // namespace ferry::core
