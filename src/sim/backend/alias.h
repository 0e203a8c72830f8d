// Device memory is host memory, so the CPU's kernels can work on it in place through a CPU tensor that aliases it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace ferry::sim {

// A CPU storage over the same bytes, which keeps them alive. If it is resized it gets memory of its own.
c10::Storage alias_storage(const c10::Storage& storage);

// A tensor with the shape, type and flags of `like` on the device and memory of `storage`.
at::Tensor tensor_over(c10::Storage storage, const at::Tensor& like);

inline at::Tensor alias_on_cpu(const at::Tensor& tensor) {
  return tensor_over(alias_storage(tensor.storage()), tensor);
}

// Keeps autograd and the CPU's autocast from seeing the work that stands in for a device's kernel.
class InsideKernel {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset};
};

}  // namespace ferry::sim
