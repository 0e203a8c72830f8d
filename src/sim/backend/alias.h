// Device memory is host memory, so the CPU's kernels can work on it in place through a CPU tensor that aliases it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "sim/model/machine.h"

namespace ferry::sim {

inline bool is_simulated(const at::Tensor& tensor) { return tensor.device().type() == front_end().type; }

// The memory of `tensor`, which must outlive the result.
inline Use use_of(const at::Tensor& tensor, bool writes) {
  return {backing_address(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(), tensor.scalar_type(), writes};
}

// A CPU storage over the same bytes. If it is resized it gets memory of its own. An alias that a graph may keep must
// not own the bytes, or torch could not reuse them.
c10::Storage alias_storage(const c10::Storage& storage, bool owning);

// A tensor with the shape, type and flags of `like` on the device and memory of `storage`.
at::Tensor tensor_over(c10::Storage storage, const at::Tensor& like);

// It does not keep the memory alive.
inline at::Tensor alias_on_cpu(const at::Tensor& tensor) {
  return tensor_over(alias_storage(tensor.storage(), /*owning=*/false), tensor);
}

// Keeps autograd and the CPU's autocast from seeing the work that stands in for a device's kernel.
class InsideKernel {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset};
};

}  // namespace ferry::sim
