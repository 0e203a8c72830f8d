#include "core/weights/arena.h"

#include <c10/core/DeviceGuard.h>

namespace ferry::core {

Arena make_arena(const Lane* lane, c10::Storage memory) {
  if (lane == nullptr) return std::make_shared<c10::Storage>(std::move(memory));
  const auto release = [device = lane->device, fork_guard = ForkGuard()](c10::Storage* storage) {
    std::shared_ptr<c10::Storage> owned(storage);
    if (!fork_guard.in_own_process() || is_exiting()) return leak(std::move(owned));
    const c10::DeviceGuard guard(device);  // Note [Stray contexts]: freeing records events
    owned.reset();
  };
  return {new c10::Storage(std::move(memory)), release};
}

c10::Storage window_on(const Arena& memory, size_t offset, size_t bytes) {
  const auto release = [](void* owner) { delete static_cast<Arena*>(owner); };
  void* first = static_cast<std::byte*>(memory->mutable_data()) + offset;
  return {c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(first, new Arena(memory), release, memory->device())};
}

}  // namespace ferry::core
