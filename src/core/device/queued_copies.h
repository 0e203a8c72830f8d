// Note [Queued copies of pinned memory]
// `Tensor.to` reads pinned memory in stream order, so it may follow a download that has not run yet:
//   caller's stream: [compute, queued] [download into P, queued] [upload from P]
// The engine reads P at once, on the host or on its upload stream. So the host first waits for the caller's stream if
// such a download may be queued. Torch's pinned allocator notes each stream that has copied a block, in either
// direction, so a freshly pinned block needs no wait. Of any other pinned memory nothing is known, and it always waits.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "core/device/lane.h"

namespace ferry::core {

// Asks about the host tensors of one upload.
class QueuedDownloads {
 public:
  QueuedDownloads(const Lane& lane, size_t tensors) : lane_(lane), asks_stream_(tensors > kMostQuestions) {}

  // Whether work that the caller's stream has queued may still write `tensor`. The host does not wait.
  bool may_write(const at::Tensor& tensor);

 private:
  // Only the driver knows whether the user has registered ordinary memory with it. Past this many tensors, it is
  // cheaper to ask first whether anything is queued. If so, the host is ahead of the device and has time for the
  // questions.
  static constexpr size_t kMostQuestions = 16;

  const Lane& lane_;
  bool asks_stream_;
  bool may_be_busy_ = true;
};

// Adds the devices, other than `except`, on which the caller may have queued a copy of the host memory of `storage`.
// `known` is what `Lane::all` gave.
void add_copying_devices(const c10::Storage& storage, c10::Device except, std::span<Lane* const> known,
                         std::vector<c10::Device>& devices);

}  // namespace ferry::core
