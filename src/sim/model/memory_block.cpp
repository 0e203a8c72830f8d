#include "sim/model/memory_block.h"

#include <c10/util/Exception.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

namespace ferry::sim {

size_t page_size() {
  static const auto size = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return size;
}

MemoryBlock::MemoryBlock(size_t capacity, c10::DeviceIndex device, Stream* pool_stream)
    : capacity(capacity), device(device), pool_stream(pool_stream) {
  void* memory = pinned() ? mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                          : std::aligned_alloc(kDeviceAlignment, capacity);
  TORCH_CHECK_WITH(OutOfMemoryError, memory != nullptr && memory != MAP_FAILED,
                   "sim is out of memory: the host cannot back another ", capacity, " bytes");
  data = static_cast<std::byte*>(memory);
}

MemoryBlock::MemoryBlock(std::byte* data, size_t size)
    : capacity(size), device(kHost), pool_stream(nullptr), registered(true), data(data) {}

Allocation MemoryBlock::allocation_at(const std::byte* address) const {
  const auto after = parts.upper_bound(address);
  return after == parts.begin() ? Allocation{generation, pool_stream} : std::prev(after)->second;
}

MemoryBlock::~MemoryBlock() {
  if (registered) return;
  if (pinned()) {
    munmap(data, capacity);
  } else {
    std::free(data);
  }
}

}  // namespace ferry::sim
