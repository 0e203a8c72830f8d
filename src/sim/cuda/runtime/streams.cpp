// Entry points for streams and events. Priorities have no effect.
//
// Note [Polls by torch's allocators]
// Torch's allocators poll events at every allocation, to see which freed blocks they may reuse. If those polls finished
// work, as the program's own polls do, any few allocations would hide a missing wait. So an allocator is told only of
// what the host has already seen finish, as if the device were far behind. Memory then grows with the host's lead, as
// it does on a GPU. To bound that, an event does finish once kLongestLead bytes were allocated after it.
#include "sim/model/streams.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

#include <string_view>
#include <unordered_map>

#include "sim/cuda/runtime/runtime.h"

namespace ferry::sim::cuda {
namespace {

constexpr uint64_t kLongestLead = uint64_t{1} << 30U;
constexpr int kHighestPriority = -5;

// Querying this event only notes where the call came from.
EventHandle probe;
thread_local const void* probe_caller = nullptr;

// The allocators are in c10_cuda and torch_cuda. The only other caller there is the query of a c10::Event.
bool is_allocator(const void* caller) {
  static const void* const event_query = [] {
    c10::impl::getDeviceGuardImpl(c10::DeviceType::CUDA)->queryEvent(&probe);
    return probe_caller;
  }();
  static auto& verdicts = *new std::unordered_map<const void*, bool>;
  {
    const Locked machine;
    if (const auto found = verdicts.find(caller); found != verdicts.end()) return found->second;
  }
  Dl_info object{};  // Looked up outside our lock, because dladdr takes the loader's.
  const std::string_view path = dladdr(caller, &object) != 0 ? object.dli_fname : "";
  const bool verdict =
      caller != event_query && (path.ends_with("libc10_cuda.so") || path.ends_with("libtorch_cuda.so"));
  const Locked machine;
  return verdicts[caller] = verdict;
}

bool allocator_may_reuse(Machine& machine, const EventHandle& handle) {
  const VectorClock& clock = handle.event.stamp.clock;
  if (runtime().allocated_ever - handle.allocated_when_recorded > kLongestLead && !is_held(machine, clock))
    learn(machine, clock);
  return machine.known.covers(clock);
}

Status check_may_wait_for(const EventHandle& handle) {
  const std::shared_ptr<Capture> capture = handle.capture.lock();
  if (!capture) return check_may_wait();
  capture->invalidated = true;
  return fail(kCapturedEvent);
}

}  // namespace

FERRY_CUDA_API Status cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = kHighestPriority;
  return kSuccess;
}

FERRY_CUDA_API Status cudaStreamCreateWithPriority(StreamHandle** handle, unsigned /*flags*/, int priority) {
  return locked([&](Locked& machine) {
    *handle = new StreamHandle{use_current_device(*machine), std::clamp(priority, kHighestPriority, 0)};
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaStreamCreateWithFlags(StreamHandle** handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}

FERRY_CUDA_API Status cudaStreamCreate(StreamHandle** handle) { return cudaStreamCreateWithFlags(handle, 0); }

// The handle is kept, because torch's allocator may still name the stream.
FERRY_CUDA_API Status cudaStreamDestroy(StreamHandle* /*handle*/) { return kSuccess; }

FERRY_CUDA_API Status cudaStreamGetPriority(StreamHandle* handle, int* priority) {
  return locked([&](Locked& machine) {
    *priority = use_stream(*machine, handle).id == 0 ? 0 : handle->priority;
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaStreamQuery(StreamHandle* handle) {
  return locked([&](Locked& machine) {
    Stream& stream = use_stream(*machine, handle);
    if (const Status status = check_may_wait(&stream)) return status;
    return poll_stream(*machine, stream) ? kSuccess : kNotReady;
  });
}

FERRY_CUDA_API Status cudaStreamSynchronize(StreamHandle* handle) {
  return locked([&](Locked& machine) {
    Stream& stream = use_stream(*machine, handle);
    if (const Status status = check_may_wait(&stream)) return status;
    synchronize_stream(machine, stream);
    return kSuccess;
  });
}

// Waiting for an event of a capture makes the stream part of that capture.
FERRY_CUDA_API Status cudaStreamWaitEvent(StreamHandle* handle, const EventHandle* event, unsigned /*flags*/) {
  return locked([&](Locked& machine) {
    Stream& stream = use_stream(*machine, handle);
    if (const std::shared_ptr<Capture> capture = event->capture.lock()) stream.capture = capture;
    stream.tail.join(event->event.stamp);
    ++machine->counters.stream_waits;
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaEventCreateWithFlags(EventHandle** event, unsigned /*flags*/) {
  return locked([&](Locked& machine) {
    use_current_device(*machine);
    *event = new EventHandle;
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaEventCreate(EventHandle** event) { return cudaEventCreateWithFlags(event, 0); }

FERRY_CUDA_API Status cudaEventDestroy(const EventHandle* event) {
  if (!in_bad_fork()) delete event;
  return kSuccess;
}

FERRY_CUDA_API Status cudaEventRecord(EventHandle* event, StreamHandle* handle) {
  return locked([&](Locked& machine) {
    Stream& stream = use_stream(*machine, handle);
    ++machine->event_records;
    *event = {{host_only() ? Stamp{} : stamp_of(*machine, stream)}, runtime().allocated_ever, stream.capture};
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaEventRecordWithFlags(EventHandle* event, StreamHandle* handle, unsigned /*flags*/) {
  return cudaEventRecord(event, handle);
}

FERRY_CUDA_API Status cudaEventQuery(EventHandle* event) {
  const void* caller = __builtin_return_address(0);
  if (event == &probe) {
    probe_caller = caller;
    return kSuccess;
  }
  if (host_only()) return kSuccess;
  return guarded([&] {
    const bool by_allocator = is_allocator(caller);
    const Locked machine;
    if (by_allocator) return allocator_may_reuse(*machine, *event) ? kSuccess : kNotReady;
    if (const Status status = check_may_wait_for(*event)) return status;
    return poll(*machine, event->event) ? kSuccess : kNotReady;
  });
}

FERRY_CUDA_API Status cudaEventSynchronize(const EventHandle* event) {
  return locked([&](Locked& machine) {
    if (const Status status = check_may_wait_for(*event)) return status;
    wait(machine, Stamp(event->event.stamp));  // A copy, as the event may be recorded again during the wait.
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaEventElapsedTime(float* ms, const EventHandle* start, const EventHandle* end) {
  return locked([&](Locked& /*machine*/) {
    *ms = static_cast<float>(end->event.stamp.time - start->event.stamp.time);
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaEventElapsedTime_v2(float* ms, const EventHandle* start, const EventHandle* end) {
  return cudaEventElapsedTime(ms, start, end);
}

}  // namespace ferry::sim::cuda
