#pragma once

#include <ATen/ThreadLocalState.h>
#include <c10/core/Stream.h>
#include <c10/util/FunctionRef.h>

#include <optional>
#include <vector>

namespace ferry::core {

// A caller's thread-local settings, for a background thread that runs code in its place: grad and inference modes,
// autocast, the default device and other modes, and the current streams.
class ThreadContext {
 public:
  // The work's current device will be `target`, or else the caller's current accelerator. A new thread is on device 0,
  // where the mere pinning of a tensor would create a context.
  explicit ThreadContext(c10::Device target);

  // Runs `work` under these settings. The device and the streams stay set afterwards.
  void run(c10::function_ref<void()> work) const;

 private:
  at::ThreadLocalState state_;
  std::optional<c10::Device> device_;
  std::vector<c10::Stream> streams_;
};

}  // namespace ferry::core
