// The entry points behind standin.py.
#include "runtime.h"

namespace standin {

STANDIN_API void standin_set_schedule(Schedule schedule) {
  Call call;
  call.wait_for_device(Timeline::kEveryDevice);
  call->timeline.schedule = schedule;
}

STANDIN_API void standin_read_counters(Counters* counters) {
  const Call call;
  *counters = call->counters;
  counters->host_waits = this_thread().waits;
  counters->device_bytes = static_cast<int64_t>(call->memory.allocations.total_bytes());
  counters->pinned_bytes = static_cast<int64_t>(call->memory.pinned.total_bytes());
}

STANDIN_API std::shared_ptr<Stall>* standin_begin_stall(void* stream) {
  auto stall = std::make_shared<Stall>();
  stall->owner = std::this_thread::get_id();
  const Call call;
  call->timeline.queue(call->use_stream(stream), stall);
  return new std::shared_ptr<Stall>(std::move(stall));
}

// Frees the handle. False if a wait had ended the stall already.
STANDIN_API bool standin_end_stall(std::shared_ptr<Stall>* handle) {
  const std::unique_ptr<std::shared_ptr<Stall>> owned(handle);
  Stall& stall = **owned;
  const Call call;
  const bool was_running = !stall.has_ended();
  call->timeline.end_stall(stall);
  return was_running;
}

}  // namespace standin
