#pragma once

#include <c10/core/Device.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

#include "core/runtime/process.h"

namespace ferry::core {

// A device's background thread. It starts with its first job and binds the device only then.
class Worker final : public Task, public std::enable_shared_from_this<Worker> {
 public:
  explicit Worker(c10::Device device) : device_(device) {}

  // Jobs run in order and must not throw.
  void submit(std::function<void()> job);
  void finish_work() override;

 private:
  [[noreturn]] void serve();

  c10::Device device_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  size_t unfinished_ = 0;
  bool started_ = false;
};

}  // namespace ferry::core
