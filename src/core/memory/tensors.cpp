#include "core/memory/tensors.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>

#include <bit>
#include <new>

#include "core/memory/aliases.h"
#include "core/memory/free_list.h"
#include "core/memory/host_cache.h"
#include "core/runtime/counters.h"
#include "core/runtime/worker.h"

namespace ferry::core {
namespace {

class ResultStorage final : public c10::StorageImpl, public Recycled<ResultStorage> {
 public:
  ResultStorage(size_t bytes, c10::DataPtr memory, c10::Allocator* allocator)
      : StorageImpl(use_byte_size_t(), static_cast<int64_t>(bytes), std::move(memory), allocator,
                    /*resizable=*/allocator != nullptr) {}
};

// An ordinary tensor. It is constructed as a view, which has no version counter, and then takes a spare counter.
// Allocating new counters would add 14% to the host time of a packed upload of hundreds of tensors.
class ResultTensor final : public c10::TensorImpl, public Recycled<ResultTensor> {
 public:
  ResultTensor(c10::Storage&& storage, c10::DispatchKeySet keys, caffe2::TypeMeta dtype, size_t offset)
      : TensorImpl(VIEW, std::move(storage), keys, dtype) {
    storage_offset_ = static_cast<int64_t>(offset >> static_cast<unsigned>(std::countr_zero(dtype.itemsize())));
    const c10::BackendComponent backend = keys.highestBackendKey();
    key_set_ = keys | c10::getAutocastRelatedKeySetFromBackend(backend);
    if (c10::InferenceMode::is_enabled()) return;
    key_set_ = key_set_ | c10::getAutogradRelatedKeySetFromBackend(backend);
    version_counter_ = FreeList<c10::VariableVersion>::take();
    if (!version_counter_.enabled()) version_counter_ = c10::VariableVersion(0);
    if (version_counter_.current_version() != 0) version_counter_.set_version(0);
  }

  // Views, detached tensors and autograd's saved ones share the counter, and may outlive this tensor.
  ~ResultTensor() override {
    if (version_counter_.enabled() && version_counter_.unique()) FreeList<c10::VariableVersion>::keep(version_counter_);
  }

  void take_shape_of(c10::TensorImpl& source) {
    if (source.dim() < kFewestChannelsLastDims && source.is_contiguous()) {
      sizes_and_strides_ = source.sizes_and_strides();  // a new tensor's flags say contiguous already
      numel_ = source.numel();
    } else if (source.is_non_overlapping_and_dense()) {
      set_sizes_and_strides(source.sizes(), source.strides());
    } else {
      set_sizes_and_strides(source.sizes(), at::infer_dense_strides(source.sizes(), source.strides()));
    }
  }

 private:
  static constexpr int64_t kFewestChannelsLastDims = 4;
};

at::Tensor as_tensor(c10::intrusive_ptr<ResultTensor> impl) {
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim(impl.release()));
}

c10::Storage make_storage(size_t bytes, c10::DataPtr memory, c10::Allocator* allocator) {
  return c10::intrusive_ptr<c10::StorageImpl>(c10::make_intrusive<ResultStorage>(bytes, std::move(memory), allocator));
}

}  // namespace

Place place_of(const at::Tensor& tensor, const Lane& lane) {
  return {tensor.storage(), tensor.is_cpu() ? kHostKeys : lane.keys,
          static_cast<size_t>(tensor.storage_offset()) * tensor.itemsize()};
}

c10::Storage allocate_device(const Lane& lane, size_t bytes) {
  try {
    return make_storage(bytes, lane.allocator->allocate(bytes), lane.allocator);
  } catch (const std::exception& error) {
    if (lane.allocator_records_streams || !is_out_of_memory(error)) throw;
  }
  lane.reclaimer->finish_work();  // Note [Allocators without record_stream]: it may be about to free some
  return make_storage(bytes, lane.allocator->allocate(bytes), lane.allocator);
}

bool is_out_of_memory(const std::exception& error) {
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
}

c10::Storage allocate_host(size_t bytes, bool aligned) {
  c10::Allocator* allocator = c10::GetDefaultCPUAllocator();
  if (bytes >= kSmallestCachedBytes) return make_storage(bytes, allocate_cached(bytes), allocator);
  if (!aligned || bytes == 0) return make_storage(bytes, allocator->allocate(bytes), allocator);
  constexpr std::align_val_t kHostAlignment{kAlignment};
  void* memory = ::operator new(bytes, kHostAlignment);
  const auto release = [](void* owned) { ::operator delete(owned, kHostAlignment); };
  return make_storage(bytes, {memory, memory, release, c10::kCPU}, allocator);
}

c10::Storage allocate_pinned(const Lane& lane, size_t bytes) {
  const LaneGuard guard(lane);
  c10::Allocator* allocator = at::getHostAllocator(lane.device.type());
  return make_storage(bytes, allocator->allocate(bytes), allocator);
}

c10::Storage borrow_host(const void* memory, size_t bytes) {
  return make_storage(bytes, {const_cast<void*>(memory), c10::kCPU}, nullptr);
}

at::Tensor host_tensor(c10::Storage storage, at::ScalarType dtype, size_t offset, at::IntArrayRef sizes,
                       at::IntArrayRef strides) {
  auto impl =
      c10::make_intrusive<ResultTensor>(std::move(storage), kHostKeys, c10::scalarTypeToTypeMeta(dtype), offset);
  impl->set_sizes_and_strides(sizes, strides);
  return as_tensor(std::move(impl));
}

[[gnu::flatten]] at::Tensor shaped_like(const at::Tensor& source, at::ScalarType dtype, c10::Storage storage,
                                        c10::DispatchKeySet keys, size_t offset) {
  auto impl = c10::make_intrusive<ResultTensor>(std::move(storage), keys, c10::scalarTypeToTypeMeta(dtype), offset);
  impl->take_shape_of(*source.unsafeGetTensorImpl());
  return as_tensor(std::move(impl));
}

at::Tensor flat_alias(const Place& place, size_t bytes, at::ScalarType dtype) {
  const auto type = c10::scalarTypeToTypeMeta(dtype);
  auto impl =
      c10::make_intrusive<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(place.storage), place.keys, type);
  impl->set_sizes_contiguous({static_cast<int64_t>(bytes / type.itemsize())});
  impl->set_storage_offset(static_cast<int64_t>(place.offset / type.itemsize()));
  return at::Tensor(std::move(impl));
}

void queue_copy_on_device(const Place& to, const Place& from, size_t bytes) {
  const c10::InferenceMode raw;
  const auto byte = caffe2::TypeMeta::Make<uint8_t>();
  Aliases target(to.keys, 1);
  Aliases source(from.keys, 1);
  target.add(to, bytes, byte).copy_(source.add(from, bytes, byte), /*non_blocking=*/true);
}

void queue_copy(const Place& to, const Place& from, size_t bytes) {
  queue_copy_on_device(to, from, bytes);
  count_copy(bytes);
}

}  // namespace ferry::core
