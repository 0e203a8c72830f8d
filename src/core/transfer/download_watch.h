#pragma once

#include <ATen/record_function.h>
#include <c10/core/Stream.h>

#include <vector>

namespace ferry::core {

// Notes the non-blocking downloads that this thread starts while it lives. An object's own `to` may start them and
// return without waiting, or wait for the wrong device.
class DownloadWatch {
 public:
  DownloadWatch();
  DownloadWatch(const DownloadWatch&) = delete;
  DownloadWatch& operator=(const DownloadWatch&) = delete;
  ~DownloadWatch();

  // The host waits for the streams that carry those downloads.
  void synchronize() const;

 private:
  std::vector<c10::Stream> streams_;
  DownloadWatch* const outer_;
  const at::CallbackHandle callback_;
};

}  // namespace ferry::core
