#include "core/weights/shared_copies.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <mutex>
#include <string_view>

#include "core/runtime/process.h"

namespace ferry::core {

struct SharedCopies::Copy {
  size_t digest_of(const at::Tensor& tensor, size_t row) const {
    const size_t bytes = tensor.nbytes() / digests.size();
    return std::hash<std::string_view>()({static_cast<const char*>(tensor.const_data_ptr()) + row * bytes, bytes});
  }
  void take_digests(const at::Tensor& stored) {
    for (size_t row = 0; row < digests.size(); ++row) digests[row] = digest_of(stored, row);
  }
  bool differs_at(size_t row) const { return row < digests.size() && digest_of(values, row) != digests[row]; }
  bool differs_in(const Rows& rows) const {
    return std::ranges::any_of(rows, [this](size_t row) { return differs_at(row); });
  }
  bool differs() const {
    for (size_t row = 0; values.defined() && row < digests.size(); ++row) {
      if (differs_at(row)) return true;
    }
    return false;
  }

  std::mutex mutex;   // since any thread may drop the holder's memory
  at::Tensor values;  // undefined once it has been dropped unchanged
  std::vector<size_t> digests;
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
    if (!copy->differs()) copy->values.reset();
  }

  c10::Storage memory;
  std::weak_ptr<Copy> copy;
  ForkGuard fork_guard{};
};

c10::Storage SharedCopies::add(size_t weight, const at::Tensor& values, size_t rows) {
  auto copy = std::make_shared<Copy>();
  copy->values = values;
  copy->digests.resize(rows);
  copy->take_digests(values);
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

bool SharedCopies::is_changed(size_t weight, const std::optional<Rows>& rows) {
  const auto found = copies_.find(weight);
  if (found == copies_.end()) return false;
  const std::shared_ptr<Copy> copy = found->second;
  const std::scoped_lock lock(copy->mutex);
  if (copy->is_held) return rows ? copy->differs_in(*rows) : copy->differs();
  if (copy->differs()) return true;
  copies_.erase(found);
  return false;
}

// `write` may take the GIL, which a thread that drops the copy holds. So it runs without the copy's lock.
void SharedCopies::flush(size_t weight, c10::function_ref<void(const at::Tensor&)> write) {
  const auto found = copies_.find(weight);
  if (found == copies_.end()) return;
  const std::shared_ptr<Copy> copy = found->second;
  std::unique_lock lock(copy->mutex);
  const at::Tensor values = copy->values;
  if (!values.defined()) return;
  const at::Tensor snapshot = copy->is_held ? values.clone() : values;
  lock.unlock();
  write(snapshot);
  lock.lock();
  copy->values = values;
  copy->take_digests(snapshot);
  if (!copy->is_held && !copy->differs()) copies_.erase(weight);
}

void SharedCopies::update(size_t weight, const at::Tensor& values) {
  const std::shared_ptr<Copy> copy = copies_.at(weight);
  const std::scoped_lock lock(copy->mutex);
  const c10::InferenceMode raw;
  copy->values.copy_(values);
  copy->take_digests(values);
}

}  // namespace ferry::core
