#include "core/device/record_stream.h"

#include <algorithm>

#include "core/device/event.h"
#include "core/runtime/worker.h"

namespace ferry::core {
namespace {

// Memory whose freeing waits for `streams`.
struct GuardedMemory {
  Lane& lane;
  c10::DataPtr memory{};
  std::vector<c10::Stream> streams{};
  std::vector<Event> last_uses{};
  ForkGuard fork_guard{};
};

// If the streams cannot be waited for, the memory is leaked, since that is safe.
void free_after_streams(void* context) {
  auto* guarded = static_cast<GuardedMemory*>(context);
  if (!guarded->fork_guard.in_own_process() || is_exiting()) return;
  try {
    const LaneGuard guard(guarded->lane);
    for (const c10::Stream stream : guarded->streams) {
      if (stream_is_capturing(stream).value_or(false)) return;
      guarded->last_uses.emplace_back().record(guarded->lane, stream);
    }
    guarded->lane.reclaimer->submit([guarded] {
      try {
        for (const Event& last_use : guarded->last_uses) last_use.synchronize();
        delete guarded;
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the device's error reaches its next user
      }
    });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a deleter must not throw
  }
}

}  // namespace

void record_stream(Lane& lane, const c10::Storage& storage, c10::Stream stream) {
  const c10::DataPtr& memory = storage.data_ptr();
  if (memory.get() == nullptr) return;
  const c10::DeleterFnPtr own_deleter = lane.allocator->raw_deleter();
  if (lane.allocator_records_streams && (own_deleter == nullptr || memory.get_deleter() == own_deleter)) {
    return backend_of(lane.device.type()).recordDataPtrOnStream(memory, stream);
  }
  static std::mutex wrapping;
  const std::scoped_lock lock(wrapping);
  auto* guarded = memory.cast_context<GuardedMemory>(free_after_streams);
  if (guarded == nullptr) {
    guarded = new GuardedMemory{lane};
    guarded->memory = storage.set_data_ptr({memory.get(), guarded, free_after_streams, memory.device()});
  }
  if (std::ranges::find(guarded->streams, stream) == guarded->streams.end()) guarded->streams.push_back(stream);
}

}  // namespace ferry::core
