#include "core/device/thread_context.h"

#include <c10/core/CachingDeviceAllocator.h>

#include "core/device/lane.h"
#include "core/runtime/private_torch.h"
#include "core/runtime/profile_relay.h"

namespace ferry::core {
namespace {

// The accelerator that is in use, found without starting a driver.
std::optional<c10::Device> current_accelerator() {
  for (const c10::DeviceType type : {c10::kPrivateUse1, c10::kCUDA, c10::kXPU}) {
    if (!has_backend(type)) continue;
    try {
      if (c10::getDeviceAllocator(type)->initialized()) return backend_of(type).getDevice();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a back end with no such allocator is not in use
    }
  }
  return std::nullopt;
}

// Note [Profiling another thread]
at::ThreadLocalState state_without_profiler() {
  const at::ThreadLocalStateGuard restore{at::ThreadLocalState()};
  if (is_being_profiled()) leave_profiler();
  return {};
}

}  // namespace

ThreadContext::ThreadContext(c10::Device target)
    : state_(state_without_profiler()), device_(Lane::find(target) != nullptr ? target : current_accelerator()) {
  if (!device_) return;
  const Backend& backend = backend_of(device_->type());
  for (c10::DeviceIndex index = 0; index < backend.deviceCount(); ++index) {
    const c10::Stream stream = backend.getStream({device_->type(), index});
    if (stream.id() != 0) streams_.push_back(stream);
  }
}

void ThreadContext::run(c10::function_ref<void()> work) const {
  if (device_) {
    const Backend& backend = backend_of(device_->type());
    if (backend.getDevice() != *device_) backend.uncheckedSetDevice(*device_);
    for (const c10::Stream& stream : streams_) backend.exchangeStream(stream);
  }
  const at::ThreadLocalStateGuard state(state_);
  // Only leaving an autocast block clears its cache of cast weights, and this thread never leaves the caller's.
  at::autocast::set_autocast_cache_enabled(false);
  work();
}

}  // namespace ferry::core
