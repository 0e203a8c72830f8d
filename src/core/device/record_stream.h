#pragma once

#include <c10/core/Storage.h>

#include "core/device/lane.h"

namespace ferry::core {

// Keeps the memory of `storage`, once it is freed, from being reused before the work that `stream` has queued by then.
//
// Note [Allocators without record_stream]
// Torch's `record_stream` does nothing under a pluggable allocator such as RMM's. For memory that the allocator did not
// make, such as a DLPack tensor's, it does nothing or aborts. In those cases the storage gets a deleter of ours, which
// has a background thread free the memory when the stream has caught up.
void record_stream(Lane& lane, const c10::Storage& storage, c10::Stream stream);

}  // namespace ferry::core
