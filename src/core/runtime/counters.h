#pragma once

#include <cstddef>
#include <cstdint>

namespace ferry::core {

void count_copy(size_t bytes);
void count_host_wait();
void count_staging(int64_t change);

// From here on, the calling thread's waits stall no caller and are not counted.
void mark_background_thread();

}  // namespace ferry::core
