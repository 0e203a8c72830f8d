// Large allocations that many tensors lie in, each with a storage of its own.
#pragma once

#include <memory>

#include "core/memory/tensors.h"

namespace ferry::core {

using Arena = std::shared_ptr<const c10::Storage>;

// Memory that any thread may be the last to drop: it is freed under a guard for `lane`'s device, and not at all after
// a fork or during exit. Without a lane it is ordinary host memory.
Arena make_arena(const Lane* lane, c10::Storage memory);

// A storage for a range of `memory`, which it keeps alive.
c10::Storage window_on(const Arena& memory, size_t offset, size_t bytes);

}  // namespace ferry::core
