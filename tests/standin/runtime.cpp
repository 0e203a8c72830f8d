#include "runtime.h"

namespace standin {
namespace {

// Null, cudaStreamLegacy and cudaStreamPerThread all stand for the default stream here.
constexpr uintptr_t kLastDefaultHandle = 2;

// Never destroyed: torch calls in from the destructors of its own statics.
Runtime& the_runtime() {
  static auto* const runtime = new Runtime;
  return *runtime;
}

}  // namespace

Thread& this_thread() {
  thread_local Thread thread;
  return thread;
}

Status refuse(Status error) {
  this_thread().last_error = error;
  return error;
}

Runtime::Runtime() {
  for (int device = 0; device < kDeviceCount; ++device) {
    default_streams[device] = &timeline.add_stream(device, /*is_default=*/true);
  }
}

int Runtime::use_current_device() {
  const int device = this_thread().device;
  contexts.set(device);
  return device;
}

Stream& Runtime::use_stream(void* handle) {
  const bool is_default = reinterpret_cast<uintptr_t>(handle) <= kLastDefaultHandle;
  return is_default ? *default_streams[use_current_device()] : *static_cast<Stream*>(handle);
}

Call::Call() : runtime_(the_runtime()), lock_(runtime_.mutex) {}

void Call::wait(Moment moment) {
  ++this_thread().waits;
  runtime_.timeline.wait(moment, lock_);
}

void Call::wait_for_device(int device) {
  ++this_thread().waits;
  runtime_.timeline.wait_for_device(device, lock_);
}

}  // namespace standin
