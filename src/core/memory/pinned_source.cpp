#include "core/memory/pinned_source.h"

#include <ATen/core/CachingHostAllocator.h>

#include "core/runtime/counters.h"

namespace ferry::core {
namespace {

class CountedStorage final : public c10::StorageImpl {
 public:
  CountedStorage(size_t bytes, c10::Allocator* allocator)
      : StorageImpl(use_byte_size_t(), static_cast<int64_t>(bytes), allocator, /*resizable=*/false),
        counted_(static_cast<int64_t>(bytes)) {
    count_pinned(counted_);
  }
  ~CountedStorage() override { count_pinned(-counted_); }

  // Torch calls this when only weak references are left.
  void release_resources() override {
    StorageImpl::release_resources();
    count_pinned(-std::exchange(counted_, 0));
  }

 private:
  int64_t counted_;
};

}  // namespace

c10::Storage try_pin(const Lane& lane, size_t bytes, bool can_do_without) {
  try {
    const LaneGuard guard(lane);
    return c10::intrusive_ptr<c10::StorageImpl>(
        c10::make_intrusive<CountedStorage>(bytes, at::getHostAllocator(lane.device.type())));
  } catch (const std::exception&) {
    if (can_do_without) return {};
  }
  release_idle_pinned_memory(lane);
  return try_pin(lane, bytes, /*can_do_without=*/true);
}

void report_pinned_shortage() {
  TORCH_WARN(
      "torchferry is short of pinned memory, so its copies are slower and may wait for compute. Pin less elsewhere, "
      "offload less, or lower the limit with set_staging_limit.");
}

void release_idle_pinned_memory(const Lane& lane) {
  if (is_exiting()) return;
  const LaneGuard guard(lane);
  at::getHostAllocator(lane.device.type())->empty_cache();
}

}  // namespace ferry::core
