#include "core/transfer/peer.h"

#include "core/runtime/profiler_scope.h"
#include "core/transfer/coalesce.h"

namespace ferry::core {

// ATen's copy between devices makes each current stream wait for the other, which is all the ordering needed. Those
// waits are also what makes one copy for a group worth two kernels.
void copy_between(Lane& from, Lane& to, const SourcePlan& source_plan, bool packed, const Results& results) {
  const ProfilerScope scope("ferry::peer");
  const LaneGuard guard(to);
  const auto fetch = [&to](const Place& source, size_t bytes) {
    c10::Storage memory = allocate_device(to, bytes);
    queue_copy({memory, to.keys}, source, bytes);
    return memory;
  };
  const auto gathered = [&from](const Group& group) {
    const LaneGuard source_guard(from);
    return gather(from, group);
  };

  make_empty(to, source_plan.empty, results);
  for (const Group& group : source_plan.groups) {
    results.current_leaf = group.items[0].leaf;
    const c10::Storage buffer = group.items.size() == 1 ? fetch(place_of(*group.items[0].source, from), group.bytes)
                                                        : fetch({gathered(group), from.keys}, group.bytes);
    slice(to, group, buffer, results);
    if (!packed) scatter(to, group, buffer, results);
  }
  for (const Item& item : source_plan.large) {
    at::Tensor& result = results.of(item);
    result = shaped_like(*item.source, item.dtype, fetch(place_of(*item.source, from), item.bytes), to.keys);
  }
}

}  // namespace ferry::core
