#include "core/memory/host_cache.h"

#include <c10/util/Exception.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <mutex>

#include "core/memory/staging.h"

namespace ferry::core {
namespace {

std::atomic<size_t> host_cache_limit{kDefaultStagingLimit};

struct HostCache {
  // The most recently freed block that is at most a quarter too large, or null.
  void* take(size_t bytes) {
    const std::scoped_lock lock(mutex);
    const auto found = std::find_if(blocks.rbegin(), blocks.rend(), [bytes](void* block) {
      return malloc_usable_size(block) >= bytes && malloc_usable_size(block) - bytes <= bytes / 4;
    });
    if (found == blocks.rend()) return nullptr;
    void* block = *found;
    blocks.erase(std::next(found).base());
    cached_bytes -= malloc_usable_size(block);
    return block;
  }

  void keep(void* block) {
    if (malloc_usable_size(block) > host_cache_limit) return std::free(block);
    {
      const std::scoped_lock lock(mutex);
      blocks.push_back(block);
      cached_bytes += malloc_usable_size(block);
    }
    shrink_to(host_cache_limit);
  }

  void shrink_to(size_t bytes) {
    const std::scoped_lock lock(mutex);
    for (; cached_bytes > bytes; blocks.pop_front()) {
      cached_bytes -= malloc_usable_size(blocks.front());
      std::free(blocks.front());
    }
  }

  std::mutex mutex;
  std::deque<void*> blocks;  // oldest first
  size_t cached_bytes = 0;
};

}  // namespace

c10::DataPtr allocate_cached(size_t bytes) {
  auto& cache = per_process<HostCache>();
  void* block = cache.take(bytes);
  if (block == nullptr && posix_memalign(&block, getpagesize(), bytes) != 0) {
    cache.shrink_to(0);
    TORCH_CHECK_WITH(OutOfMemoryError, posix_memalign(&block, getpagesize(), bytes) == 0,
                     "The host is out of memory: tried to allocate ", bytes, " bytes.");
  }
  return {block, block, [](void* freed) { per_process<HostCache>().keep(freed); }, c10::kCPU};
}

void set_host_cache_limit(size_t bytes) {
  host_cache_limit = bytes;
  per_process<HostCache>().shrink_to(bytes);
}

}  // namespace ferry::core
