#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "sim/backend/backend.h"
#include "sim/model/capture.h"
#include "sim/model/heap.h"

namespace ferry::sim {
namespace {

void copy_on_device(void* to, const void* from, size_t nbytes) {
  copy_within_device(current_stream(-1), "copy of a storage", to, from, nbytes);
}

class SimAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t nbytes) override {
    const c10::DeviceIndex device = this_thread().device;
    void* data = nbytes == 0 ? nullptr : allocate_block(*Locked(), device, nbytes);
    return {data, data, free_block, {kSim, device}};
  }

  c10::DeleterFnPtr raw_deleter() const override { return free_block; }
  void copy_data(void* to, const void* from, size_t nbytes) const override { copy_on_device(to, from, nbytes); }
  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    const Locked machine;
    for (int device = 0; device < device_count(); ++device) release_cache(*machine, static_cast<int8_t>(device));
  }

  // Like CUDA's allocator, it ignores memory that it did not allocate.
  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    if (pointer.get() == nullptr || pointer.get_deleter() != free_block) return;
    const Locked machine;
    machine->find(pointer.get_context())->record_stream(&machine->stream(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    return Locked()->heap(checked_index(device)).stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    for_each_stat(checked_index(device), [](auto& stat) { stat.reset_accumulated(); });
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    for_each_stat(checked_index(device), [](auto& stat) { stat.reset_peak(); });
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    device = checked_index(device);
    const Locked machine;
    machine->create_context(device);
    const Heap& heap = machine->heap(device);
    return {heap.limit - std::min(heap.limit, reserved_bytes(heap)), heap.limit};
  }

  static void for_each_stat(c10::DeviceIndex device, void (*visit)(c10::CachingAllocator::Stat&)) {
    const Locked machine;
    auto& stats = machine->heap(device).stats;
    for (auto* stat : {&stats.allocation, &stats.allocated_bytes, &stats.active_bytes, &stats.reserved_bytes}) {
      visit((*stat)[0]);
    }
  }
};

using HostBlock = at::HostBlock<c10::Stream>;

void free_pinned(void* context) {
  const std::unique_ptr<HostBlock> block(static_cast<HostBlock*>(context));
  if (block) free_block(block->ptr_);
}

// As with torch's caching allocators of pinned memory, the context of an allocation is a block with its streams.
class SimCachingHostAllocator final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t nbytes) override {
    if (nbytes == 0) return {nullptr, nullptr, free_pinned, at::kCPU};
    void* data = allocate_block(*Locked(), kHost, nbytes);
    return {data, new HostBlock(nbytes, data), free_pinned, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }

  bool record_event(void* pointer, void* /*context*/, c10::Stream stream) override {
    const Locked machine;
    const auto block = machine->find(pointer);
    if (!block || !block->pinned()) return false;
    block->record_stream(&machine->stream(stream));
    return true;
  }

  void empty_cache() override { release_cache(*Locked(), kHost); }

  at::HostStats get_stats() override {
    const auto stats = Locked()->pinned.stats;
    at::HostStats result;
    result.active_requests = stats.allocation[0];
    result.active_bytes = stats.allocated_bytes[0];
    result.allocated_bytes = stats.reserved_bytes[0];
    result.num_host_alloc = stats.num_device_alloc;
    result.num_host_free = stats.num_device_free;
    return result;
  }

  void reset_accumulated_stats() override {
    SimAllocator::for_each_stat(kHost, [](auto& stat) { stat.reset_accumulated(); });
  }

  void reset_peak_stats() override {
    SimAllocator::for_each_stat(kHost, [](auto& stat) { stat.reset_peak(); });
  }
};

}  // namespace

c10::DeviceAllocator* device_allocator() {
  static auto* const allocator = new SimAllocator;
  return allocator;
}

void register_allocators() {
  c10::SetAllocator(kSim, device_allocator());
  at::setHostAllocator(kSim, new SimCachingHostAllocator);
}

void note_copy_on_stream(const c10::Storage& host_memory, c10::Stream stream) {
  auto* block = host_memory.data_ptr().cast_context<HostBlock>(free_pinned);
  if (block == nullptr) return;
  const std::scoped_lock lock(block->mutex_);
  block->streams_.insert(stream);
}

void resize_storage(const c10::Storage& storage, size_t nbytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr data = storage.allocator()->allocate(nbytes);
  if (storage.data() != nullptr) copy_on_device(data.get(), storage.data(), std::min(nbytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(nbytes);
}

}  // namespace ferry::sim
