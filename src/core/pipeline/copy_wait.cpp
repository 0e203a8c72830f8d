#include "core/pipeline/copy_wait.h"

namespace ferry::detail {

PrefetchTotals::PrefetchTotals() : on_device(std::make_shared<core::StreamWaits>()) {}

double PrefetchTotals::all_copy_waits() const { return copy_wait + on_device->seconds(); }

}  // namespace ferry::detail
