#pragma once

#include <c10/util/FunctionRef.h>

#include <cstddef>

namespace ferry::core {

// How many threads `parallel_for` may use: up to four, of the processors that this rank has. It ignores torch's number
// of threads, which `torchrun` sets to one.
int parallel_threads();

// Calls `work`, which must not throw, for each index below `count`, on this thread and on up to three helpers.
// Threads claim the indices one by one, so the caller never waits for a helper that has not got a core. OpenMP would
// wait for its whole team, which takes milliseconds while a DataLoader's workers keep the cores busy.
void parallel_for(size_t count, c10::function_ref<void(size_t)> work);

}  // namespace ferry::core
