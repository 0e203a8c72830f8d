#pragma once

#include <c10/core/Allocator.h>

namespace ferry::core {

// From this size on, the C library may get each allocation fresh from the system.
inline constexpr size_t kSmallestCachedBytes = size_t{1} << 20;

// Ordinary host memory, at a multiple of the page size, from a cache of freed blocks. Filling fresh memory costs a page
// fault per 4 KiB, which is several times the copy itself.
c10::DataPtr allocate_cached(size_t bytes);

// Caps the freed memory that is kept, and frees what is over the cap.
void set_host_cache_limit(size_t bytes);

}  // namespace ferry::core
