#pragma once

#include "core/device/lane.h"
#include "core/transfer/results.h"

namespace ferry::core {

// Copies the leaves of `source_plan` between two accelerators, after the caller's queued work on both, and orders the
// caller's streams after it. The host does not wait.
void copy_between(Lane& from, Lane& to, const SourcePlan& source_plan, bool packed, const Results& results);

}  // namespace ferry::core
