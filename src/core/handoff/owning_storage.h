#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>

#include <optional>

#include "core/memory/free_list.h"

namespace ferry::core {

// The storage of a tensor from the hand-off. It says which batch of the inbox it belongs to, if any, and where.
class BatchStorage : public c10::StorageImpl {
 public:
  BatchStorage(void* memory, size_t bytes)
      : StorageImpl(use_byte_size_t(), static_cast<int64_t>(bytes), c10::DataPtr(memory, c10::kCPU),
                    c10::GetDefaultCPUAllocator(), /*resizable=*/true) {}

  // Null if the tensor has other storage.
  static const BatchStorage* of(const at::Tensor& tensor) {
    return dynamic_cast<const BatchStorage*>(tensor.storage().unsafeGetStorageImpl());
  }

  uint64_t batch = 0;
  size_t range = 0;
};

// Resizable storage on host memory that stays valid while an `Owner` lives.
//
// The owner belongs to the storage and not to its DataPtr, which torch replaces when a tensor is sent to another
// process. A NumPy view still points at the old memory then. Batches from a plain loader never meet that, because
// their memory is torch's shared memory already.
template <class Owner>
class OwningStorage final : public BatchStorage, public Recycled<OwningStorage<Owner>> {
 public:
  template <class... Arguments>
  static c10::Storage make(void* memory, size_t bytes, Arguments&&... of_owner) {
    auto storage = c10::make_intrusive<OwningStorage>(memory, bytes);
    storage->owner_.emplace(std::forward<Arguments>(of_owner)...);
    return c10::intrusive_ptr<c10::StorageImpl>(std::move(storage));
  }

  // Null unless `storage` is of this class and still on its first memory.
  static const Owner* owner_of(const c10::StorageImpl& storage) {
    const auto* own = dynamic_cast<const OwningStorage*>(&storage);
    return own != nullptr && own->data() == own->memory_ ? &*own->owner_ : nullptr;
  }

  OwningStorage(void* memory, size_t bytes) : BatchStorage(memory, bytes), memory_(memory) {}

  // Torch calls this when only weak references are left.
  void release_resources() override {
    StorageImpl::release_resources();
    owner_.reset();
  }

 private:
  const void* memory_;
  std::optional<Owner> owner_;
};

}  // namespace ferry::core
