#include "core/weights/shared_copies.h"

#include <c10/core/InferenceMode.h>

#include <mutex>
#include <string_view>

#include "core/runtime/process.h"

namespace ferry::core {
namespace {

size_t digest_of(const at::Tensor& values) {
  return std::hash<std::string_view>()({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
}

}  // namespace

struct SharedCopies::Copy {
  bool is_changed() const { return values.defined() && digest_of(values) != digest; }

  std::mutex mutex;   // since any thread may drop the holder's memory
  at::Tensor values;  // undefined once it has been dropped unchanged
  size_t digest = 0;
  bool is_held = true;
  c10::weak_intrusive_ptr<c10::StorageImpl> held{c10::intrusive_ptr<c10::StorageImpl>()};
};

// The context of the memory that was given out.
struct SharedCopies::Holder {
  static void release(void* context) {
    const std::unique_ptr<Holder> holder(static_cast<Holder*>(context));
    const std::shared_ptr<Copy> copy = holder->fork_guard.in_own_process() ? holder->copy.lock() : nullptr;
    if (!copy || is_exiting()) return;
    const std::scoped_lock lock(copy->mutex);
    copy->is_held = false;
    if (!copy->is_changed()) copy->values.reset();
  }

  c10::Storage memory;
  std::weak_ptr<Copy> copy;
  ForkGuard fork_guard{};
};

c10::Storage SharedCopies::add(size_t weight, const at::Tensor& values) {
  auto copy = std::make_shared<Copy>();
  copy->values = values;
  copy->digest = digest_of(values);
  c10::DataPtr memory(values.mutable_data_ptr(), new Holder{values.storage(), copy}, Holder::release, at::kCPU);
  c10::Storage storage(c10::Storage::use_byte_size_t(), values.nbytes(), std::move(memory));
  copy->held = storage.getWeakStorageImpl();
  copies_[weight] = std::move(copy);
  return storage;
}

// `share_memory_` gives a storage other memory, and it is then no longer the copy.
c10::Storage SharedCopies::held(size_t weight) const {
  const auto found = copies_.find(weight);
  if (found == copies_.end()) return {};
  c10::Storage storage(found->second->held.lock());
  const std::scoped_lock lock(found->second->mutex);
  return found->second->is_held ? storage : c10::Storage();
}

at::Tensor SharedCopies::changes(size_t weight) {
  const auto found = copies_.find(weight);
  if (found == copies_.end()) return {};
  const std::shared_ptr<Copy> copy = found->second;
  const std::scoped_lock lock(copy->mutex);
  if (copy->is_changed()) return copy->values;
  if (!copy->is_held) copies_.erase(found);
  return {};
}

void SharedCopies::update(size_t weight, const at::Tensor& values) {
  const auto found = copies_.find(weight);
  if (found == copies_.end()) return;
  const std::shared_ptr<Copy> copy = found->second;
  const std::scoped_lock lock(copy->mutex);
  if (!copy->is_held) {
    copies_.erase(found);
    return;
  }
  const c10::InferenceMode raw;
  if (values.const_data_ptr() != copy->values.const_data_ptr()) copy->values.copy_(values);
  copy->digest = digest_of(copy->values);
}

}  // namespace ferry::core
