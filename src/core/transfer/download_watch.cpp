#include "core/transfer/download_watch.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "core/runtime/counters.h"
#include "core/runtime/private_torch.h"

namespace ferry::core {
namespace {

thread_local DownloadWatch* current_watch = nullptr;

// The stream that carries the call, if it is `copy_(on_host, on_device, non_blocking=True)`. `Tensor.to` ends in one.
std::optional<c10::Stream> stream_of_download(const at::RecordFunction& call) {
  if (std::string_view(call.name()) != "aten::copy_" || call.inputs().size() != 3) return std::nullopt;
  const c10::Device source = call.inputs()[1].toTensor().device();
  const bool is_download = call.inputs()[0].toTensor().is_cpu() && !source.is_cpu() && !source.is_meta();
  if (!is_download || !call.inputs()[2].toBool()) return std::nullopt;
  return backend_of(source.type()).getStream(source);
}

}  // namespace

DownloadWatch::DownloadWatch()
    : outer_(std::exchange(current_watch, this)),
      callback_(at::addThreadLocalCallback(
          at::RecordFunctionCallback([](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
            // Threads that the watched code starts inherit the callback, but have no watch.
            const auto stream = current_watch == nullptr ? std::nullopt : stream_of_download(call);
            if (stream && std::ranges::count(current_watch->streams_, *stream) == 0)
              current_watch->streams_.push_back(*stream);
            return nullptr;
          })
              .needsInputs(true)
              .scopes({at::RecordScope::FUNCTION}))) {}

DownloadWatch::~DownloadWatch() {
  at::removeCallback(callback_);
  current_watch = outer_;
}

void DownloadWatch::synchronize() const {
  for (const c10::Stream stream : streams_) {
    const c10::DeviceGuard guard(stream.device());
    if (stream.query()) continue;
    count_host_wait();
    stream.synchronize();
  }
}

}  // namespace ferry::core
