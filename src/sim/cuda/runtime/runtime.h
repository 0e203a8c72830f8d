// A stand-in for CUDA's runtime and driver, over the simulator's model.
//
// It is a shared library that is loaded before torch, so torch's calls bind to it and not to the real libcudart. It
// declares the parts of CUDA's binary interface that it needs, and so builds without a toolkit.
#pragma once

#include <c10/util/Exception.h>

#include <string>

#include "sim/model/capture.h"
#include "sim/model/machine.h"

#define FERRY_CUDA_API extern "C" __attribute__((visibility("default")))

namespace ferry::sim::cuda {

enum Status : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInitializationError = 3,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kIllegalState = 401,
  kNotReady = 600,
  kAlreadyRegistered = 712,
  kNotRegistered = 713,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
  kCapturedEvent = 907,
  kUnknown = 999,
};

// What a cudaStream_t points to. Torch makes its streams by the hundred, so each enters the model only when it is used.
struct StreamHandle {
  c10::DeviceIndex device;
  int priority;
  Stream* stream = nullptr;
};

// What a cudaEvent_t points to.
struct EventHandle {
  Event event;
  uint64_t allocated_when_recorded = 0;  // See Note [Polls by torch's allocators].
  std::weak_ptr<Capture> capture;        // Set if it was recorded on a capturing stream.
};

// The runtime's own state, guarded by the machine's lock.
struct Runtime {
  std::array<int, kMostDevices> side_streams{};
  std::vector<std::shared_ptr<Capture>> captures;
  uint64_t allocated_ever = 0;  // In bytes, of device and pinned memory.
};
Runtime& runtime();

// Makes `status` the thread's last error and returns it. `message` is what cudaGetErrorString will say.
Status fail(Status status, const std::string& message = {});
// Fails, saying that `what` cannot run without a GPU.
Status refuse(const std::string& what);

// The thread's current device, on which this creates a context.
c10::DeviceIndex use_current_device(Machine& machine);
// Null, cudaStreamLegacy and cudaStreamPerThread all mean the current device's default stream.
Stream& use_stream(Machine& machine, StreamHandle* handle);

// Fails if a capture forbids the calling thread to wait for the device or to query it, and invalidates that capture.
// `stream` is the one to be waited for, if any.
Status check_may_wait(const Stream* stream = nullptr);

// Runs the body of an entry point, and turns its exceptions into errors.
template <typename Body>
Status guarded(const Body& body) noexcept {
  if (in_bad_fork()) return fail(kInitializationError);
  try {
    return body();
  } catch (const c10::OutOfMemoryError&) {
    return fail(kOutOfMemory);
  } catch (const c10::Error& error) {
    return fail(kUnknown, error.what_without_backtrace());
  } catch (const std::exception& error) {
    return fail(kUnknown, error.what());
  }
}

// The same under the machine's lock.
template <typename Body>
Status locked(const Body& body) noexcept {
  return guarded([&] {
    Locked machine;
    return body(machine);
  });
}

}  // namespace ferry::sim::cuda
