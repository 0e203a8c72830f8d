#pragma once

#include "core/device/lane.h"
#include "core/transfer/results.h"

namespace ferry::core {

// Copies the leaves of `crossing` between two accelerators, after the caller's queued work on both, and orders the
// caller's streams after it. The host does not wait.
void copy_between(Lane& from, Lane& to, const Crossing& crossing, bool packed, const Manifest& manifest);

}  // namespace ferry::core
