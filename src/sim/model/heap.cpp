#include "sim/model/heap.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "sim/model/streams.h"

namespace ferry::sim {
namespace {

// Queued work never finishes by itself, so the cache of a program that never waits would grow without end. When more
// than this many blocks of the right size are busy, the oldest one's work is run. That does not count as a host wait.
constexpr int kMostBusyBlocks = 3;

size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

void account(Heap& heap, c10::CachingAllocator::StatArray& stat, size_t before, size_t after) {
  stat[0].decrease(before);
  stat[0].increase(after);
  heap.stats.active_bytes = heap.stats.allocated_bytes;
}

void finish_work_on(Machine& machine, MemoryBlock& block) {
  if (block.busy.empty()) return;
  machine.copies.run(block.busy);
  if (block.pinned()) machine.copies.land(block.data, block.capacity);
  if (machine.observer != nullptr) machine.observer->reclaimed(block);
  block.busy = {};
}

MemoryBlock* take_cached(Machine& machine, Heap& heap, Stream* pool_stream, size_t size) {
  auto& pool = heap.cached[pool_stream];
  const auto take = [&](auto entry) {
    MemoryBlock* block = entry->second;
    pool.erase(entry);
    finish_work_on(machine, *block);
    return block;
  };
  const size_t largest = pool_stream == nullptr ? size : 2 * size;
  auto oldest = pool.end();
  int busy = 0;
  for (auto entry = pool.lower_bound(size); entry != pool.end() && entry->first <= largest; ++entry) {
    const MemoryBlock& block = *entry->second;
    if (reserved_bytes(heap) - block.size + size > heap.limit || is_held(machine, block.busy)) continue;
    if (machine.known.covers(block.busy)) return take(entry);
    if (busy++ == 0) oldest = entry;
    if (busy > kMostBusyBlocks) return take(oldest);
  }
  return nullptr;
}

}  // namespace

MemoryBlock& add_block(Machine& machine, c10::DeviceIndex device, Stream* pool_stream, size_t size) {
  Heap& heap = machine.heap(device);
  const auto fits = [&] { return size <= heap.limit && reserved_bytes(heap) <= heap.limit - size; };
  if (!fits()) {
    ++heap.stats.num_alloc_retries;
    release_cache(machine, device);
  }
  if (!fits()) {
    ++heap.stats.num_ooms;
    TORCH_CHECK_WITH(OutOfMemoryError, false, front_end().name, device == kHost ? "" : c10::str(":", +device),
                     " is out of ", device == kHost ? "pinned " : "", "memory: tried to allocate ", size,
                     " bytes with ", reserved_bytes(heap), " of ", heap.limit, " in use");
  }
  return add_block(machine,
                   std::make_shared<MemoryBlock>(round_up(size, device == kHost ? page_size() : kDeviceAlignment),
                                                 device, pool_stream),
                   size);
}

MemoryBlock& add_block(Machine& machine, const std::shared_ptr<MemoryBlock>& block, size_t size) {
  Heap& heap = machine.heap(block->device);
  block->size = size;
  account(heap, heap.stats.reserved_bytes, 0, size);
  ++heap.stats.num_device_alloc;
  machine.blocks[block->data] = block;
  return *block;
}

void remove_block(Machine& machine, MemoryBlock& block) {
  Heap& heap = machine.heap(block.device);
  if (machine.observer != nullptr) machine.observer->released(block);
  account(heap, heap.stats.reserved_bytes, block.size, 0);
  ++heap.stats.num_device_free;
  machine.blocks.erase(machine.blocks.find(block.data));
}

size_t allocated_bytes(const Heap& heap) { return heap.stats.allocated_bytes[0].current; }
size_t reserved_bytes(const Heap& heap) { return heap.stats.reserved_bytes[0].current; }

std::byte* allocate_block(Machine& machine, c10::DeviceIndex device, size_t nbytes) {
  const bool pinned = device == kHost;
  machine.create_context(this_thread().device);
  machine.maybe_fail(pinned ? Fault::kPinnedAllocation : Fault::kDeviceAllocation);
  TORCH_CHECK_WITH(OutOfMemoryError, nbytes <= SIZE_MAX / 4, "sim is out of memory: tried to allocate ", nbytes,
                   " bytes");
  const size_t size = pinned ? std::bit_ceil(nbytes) : round_up(nbytes, kDeviceAlignment);
  Heap& heap = machine.heap(device);
  Stream* pool_stream =
      pinned ? nullptr
             : &machine.stream(c10::Stream(c10::Stream::UNSAFE, {kSim, device}, this_thread().streams[device]));
  MemoryBlock* block = take_cached(machine, heap, pool_stream, size);
  if (block == nullptr) block = &add_block(machine, device, pool_stream, size);

  if (block->size != size) account(heap, heap.stats.reserved_bytes, block->size, size);
  account(heap, heap.stats.allocated_bytes, 0, size);
  heap.stats.allocation[0].increase(1);
  block->size = size;
  ++block->generation;
  // A queued copy shares the block and may still have to read what the last owner left in it.
  if (machine.blocks.at(block->data).use_count() == 1) std::memset(block->data, kPoison, nbytes);
  return block->data;
}

void free_block(void* data) {
  if (data == nullptr || in_bad_fork()) return;
  const Locked machine;
  MemoryBlock& block = *machine->find(data);
  for (const Stream* stream : block.recorded_streams) block.busy.join(stream->tail.clock);
  block.recorded_streams.clear();
  Heap& heap = machine->heap(block.device);
  account(heap, heap.stats.allocated_bytes, block.size, 0);
  heap.stats.allocation[0].decrease(1);
  // The block freed last is reused first, which is the order most likely to show a missing record_stream.
  auto& pool = heap.cached[block.pool_stream];
  const size_t key = block.pinned() ? block.size : block.capacity;
  pool.emplace_hint(block.busy.empty() ? pool.lower_bound(key) : pool.upper_bound(key), key, &block);
}

void release_cache(Machine& machine, c10::DeviceIndex device) {
  Heap& heap = machine.heap(device);
  for (auto& [pool_stream, pool] : heap.cached) {
    std::erase_if(pool, [&](const auto& entry) {
      MemoryBlock& block = *entry.second;
      if (is_held(machine, block.busy)) return false;
      finish_work_on(machine, block);
      remove_block(machine, block);
      return true;
    });
  }
}

}  // namespace ferry::sim
