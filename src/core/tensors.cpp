#include "core/tensors.h"

#include <ATen/ExpandUtils.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>

#include <bit>
#include <new>

#include "core/aliases.h"
#include "core/counters.h"
#include "core/recycled.h"

namespace ferry::core {
namespace {

c10::Storage make_storage(size_t bytes, c10::DataPtr memory, c10::Allocator* allocator) {
  using Impl = c10::intrusive_ptr<c10::StorageImpl>;
  return Impl(c10::make_intrusive<Recycled<c10::StorageImpl>>(c10::StorageImpl::use_byte_size_t(),
                                                              static_cast<int64_t>(bytes), std::move(memory), allocator,
                                                              /*resizable=*/allocator != nullptr));
}

}  // namespace

Place place_of(const at::Tensor& tensor, const Lane& lane) {
  return {tensor.storage(), tensor.is_cpu() ? kHostKeys : lane.keys,
          static_cast<size_t>(tensor.storage_offset()) * tensor.itemsize()};
}

c10::Storage allocate_device(const Lane& lane, size_t bytes) {
  return make_storage(bytes, lane.allocator->allocate(bytes), lane.allocator);
}

c10::Storage allocate_host(size_t bytes, bool aligned) {
  c10::Allocator* allocator = c10::GetDefaultCPUAllocator();
  if (!aligned || bytes == 0) return make_storage(bytes, allocator->allocate(bytes), allocator);
  constexpr std::align_val_t kHostAlignment{kAlignment};
  void* memory = ::operator new(bytes, kHostAlignment);
  const auto release = [](void* owned) { ::operator delete(owned, kHostAlignment); };
  return make_storage(bytes, {memory, memory, release, c10::kCPU}, allocator);
}

c10::Storage borrow_host(const void* memory, size_t bytes) {
  return make_storage(bytes, {const_cast<void*>(memory), c10::kCPU}, nullptr);
}

at::Tensor shaped_like(const at::Tensor& source, at::ScalarType dtype, c10::Storage storage, c10::DispatchKeySet keys,
                       size_t offset) {
  const auto type = c10::scalarTypeToTypeMeta(dtype);
  auto impl = c10::make_intrusive<Recycled<c10::TensorImpl>>(std::move(storage), keys, type);
  const auto first = static_cast<int64_t>(offset >> std::countr_zero(type.itemsize()));
  if (source.is_non_overlapping_and_dense()) {
    impl->set_sizes_and_strides(source.sizes(), source.strides(), first);
  } else {
    impl->set_sizes_and_strides(source.sizes(), at::infer_dense_strides(source.sizes(), source.strides()), first);
  }
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim(impl.release()));
}

at::Tensor flat_alias(const Place& place, size_t bytes, at::ScalarType dtype) {
  const auto type = c10::scalarTypeToTypeMeta(dtype);
  auto impl =
      c10::make_intrusive<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(place.storage), place.keys, type);
  impl->set_sizes_contiguous({static_cast<int64_t>(bytes / type.itemsize())});
  impl->set_storage_offset(static_cast<int64_t>(place.offset / type.itemsize()));
  return at::Tensor(std::move(impl));
}

void queue_copy(const Place& to, const Place& from, size_t bytes) {
  const c10::InferenceMode raw;
  const auto byte = caffe2::TypeMeta::Make<uint8_t>();
  Aliases target(to.keys, 1);
  Aliases source(from.keys, 1);
  target.add(to, bytes, byte).copy_(source.add(from, bytes, byte), /*non_blocking=*/true);
  count_copy(bytes);
}

}  // namespace ferry::core
