#include "core/weights/arena.h"

#include <c10/core/DeviceGuard.h>

#include <unordered_map>

namespace ferry::core {
namespace {

struct ArenaRanges {
  std::mutex mutex;
  std::unordered_multimap<void*, Arena> by_context;  // one entry per range
};

}  // namespace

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

// Torch's pinned allocator finds the block that a copy reads by the tensor's context, and does not reuse it until that
// copy has ended. So a range has its arena's own context, by which its deleter finds the arena again.
c10::Storage range_of(const Arena& memory, size_t offset, size_t bytes) {
  const auto release = [](void* context) {
    Arena last;  // dies after the unlock
    auto& ranges = per_process<ArenaRanges>();
    const std::scoped_lock lock(ranges.mutex);
    const auto found = ranges.by_context.find(context);
    if (found == ranges.by_context.end()) return;  // it was made before a fork
    last = std::move(found->second);
    ranges.by_context.erase(found);
  };
  void* context = memory->data_ptr().get_context();
  auto& ranges = per_process<ArenaRanges>();
  {
    const std::scoped_lock lock(ranges.mutex);
    ranges.by_context.emplace(context, memory);
  }
  void* first = static_cast<std::byte*>(memory->mutable_data()) + offset;
  return {c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(first, context, release, memory->device())};
}

}  // namespace ferry::core
