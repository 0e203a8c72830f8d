#include "core/device/thread_context.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "core/device/lane.h"

namespace ferry::core {
namespace {

// The accelerator that is in use, found without starting a driver.
std::optional<c10::Device> current_accelerator() {
  for (const c10::DeviceType type : {c10::kPrivateUse1, c10::kCUDA, c10::kXPU}) {
    if (!c10::impl::hasDeviceGuardImpl(type)) continue;
    try {
      if (c10::getDeviceAllocator(type)->initialized()) return c10::impl::getDeviceGuardImpl(type)->getDevice();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a back end with no such allocator is not in use
    }
  }
  return std::nullopt;
}

}  // namespace

ThreadContext::ThreadContext() : grad_(c10::GradMode::is_enabled()), inference_(c10::InferenceMode::is_enabled()) {}

ThreadContext::ThreadContext(c10::Device target) : ThreadContext() {
  device_ = Lane::find(target) != nullptr ? target : current_accelerator();
  if (!device_) return;
  const auto& backend = *c10::impl::getDeviceGuardImpl(device_->type());
  for (c10::DeviceIndex index = 0; index < backend.deviceCount(); ++index) {
    const c10::Stream stream = backend.getStream({device_->type(), index});
    if (stream.id() != 0) streams_.push_back(stream);
  }
}

void ThreadContext::run(const std::function<void()>& work) const {
  if (device_) {
    const auto& backend = *c10::impl::getDeviceGuardImpl(device_->type());
    if (backend.getDevice() != *device_) backend.uncheckedSetDevice(*device_);
    for (const c10::Stream& stream : streams_) backend.exchangeStream(stream);
  }
  const c10::InferenceMode inference(inference_);
  const c10::AutoGradMode grad(grad_);
  work();
}

}  // namespace ferry::core
