// An arena is one large allocation that holds many tensors. Each tensor has its own storage object: a window on it.
#pragma once

#include <memory>

#include "core/memory/tensors.h"

namespace ferry::core {

using Arena = std::shared_ptr<const c10::Storage>;

// Takes over `memory`, so that any thread may drop it last. It is freed under a guard for `lane`'s device, and leaked
// after a fork or during exit. A null `lane` means ordinary host memory.
Arena make_arena(const Lane* lane, c10::Storage memory);

// A storage for a range of `memory`, which it keeps alive.
c10::Storage range_of(const Arena& memory, size_t offset, size_t bytes);

}  // namespace ferry::core
