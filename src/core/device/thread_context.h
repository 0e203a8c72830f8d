#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <functional>
#include <optional>
#include <vector>

namespace ferry::core {

// The settings of a caller's thread that work done on its behalf must keep.
class ThreadContext {
 public:
  // Takes the calling thread's grad and inference modes.
  ThreadContext();

  // Also takes its current streams, and makes `target`, or else its current accelerator, the device to work on. A new
  // thread is on device 0, where the mere pinning of a tensor would create a context.
  explicit ThreadContext(c10::Device target);

  // Runs `work` under these settings. The device and the streams stay set afterwards.
  void run(const std::function<void()>& work) const;

 private:
  bool grad_;
  bool inference_;
  std::optional<c10::Device> device_;
  std::vector<c10::Stream> streams_;
};

}  // namespace ferry::core
