#include "core/memory/aliases.h"

#include <bit>

#include "core/memory/free_list.h"

namespace ferry::core {
namespace {

// The tensors in these lists hold no storage.
using HostAliases = FreeList<at::Tensor, struct OnHost>;
using DeviceAliases = FreeList<at::Tensor, struct OnDevice>;

}  // namespace

[[gnu::flatten]] void Aliases::clear() {
  for (at::Tensor& alias : tensors_) {
    if (alias.use_count() > 1) continue;  // a back end may keep one for later
    alias.unsafeGetTensorImpl()->release_resources();
    keys_ == kHostKeys ? HostAliases::keep(alias) : DeviceAliases::keep(alias);
  }
  tensors_.clear();
}

[[gnu::flatten]] at::Tensor& Aliases::add(const Place& place, size_t bytes, caffe2::TypeMeta dtype) {
  at::Tensor& alias = tensors_.emplace_back(keys_ == kHostKeys ? HostAliases::take() : DeviceAliases::take());
  if (alias.key_set() != keys_) return alias = flat_alias(place, bytes, dtype.toScalarType());
  c10::TensorImpl& impl = *alias.unsafeGetTensorImpl();
  const auto shift = static_cast<unsigned>(std::countr_zero(dtype.itemsize()));
  impl.set_storage_and_dtype(place.storage, dtype);
  impl.set_sizes_contiguous({static_cast<int64_t>(bytes >> shift)});
  impl.set_storage_offset(static_cast<int64_t>(place.offset >> shift));
  return alias;
}

}  // namespace ferry::core
