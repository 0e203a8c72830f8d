#include "sim/backend/alias.h"

#include <c10/core/CPUAllocator.h>

namespace ferry::sim {

c10::Storage alias_storage(const c10::Storage& storage, bool owning) {
  c10::DataPtr data(
      backing_address(storage.mutable_data()), owning ? new c10::Storage(storage) : nullptr,
      [](void* owner) { delete static_cast<c10::Storage*>(owner); }, at::kCPU);
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data), c10::GetCPUAllocator(), true};
}

at::Tensor tensor_over(c10::Storage storage, const at::Tensor& like) {
  c10::DispatchKeySet keys(c10::computeDispatchKey(std::nullopt, at::kStrided, storage.device()));
  if (like._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);
  auto impl = c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  impl->_set_conj(like.is_conj());
  impl->_set_neg(like.is_neg());
  if (like.unsafeGetTensorImpl()->is_wrapped_number()) impl->set_wrapped_number(true);
  return at::Tensor(std::move(impl));
}

}  // namespace ferry::sim
