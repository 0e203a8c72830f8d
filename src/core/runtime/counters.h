#pragma once

#include <cstddef>
#include <cstdint>

namespace ferry::core {

void count_copy(size_t bytes);
void count_host_wait();
void count_staging(int64_t change);
void count_pinned(int64_t change);

// Leaves the calling thread's waits out of the count, since they stall no caller.
void mark_background_thread();
bool is_background_thread();

}  // namespace ferry::core
