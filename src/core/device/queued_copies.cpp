#include "core/device/queued_copies.h"

#include <algorithm>

namespace ferry::core {

bool QueuedDownloads::may_write(const at::Tensor& tensor) {
  if (const auto streams = streams_that_copied(tensor.storage().data_ptr()))
    return !std::ranges::all_of(*streams, Lane::is_transfer_stream);
  if (std::exchange(asks_stream_, false)) {
    const LaneGuard guard(lane_);
    may_be_busy_ = !lane_.current_stream().query();
  }
  return may_be_busy_ && lane_.is_pinned(tensor.const_data_ptr());
}

void add_copying_devices(const c10::Storage& storage, c10::Device except, std::span<Lane* const> known,
                         std::vector<c10::Device>& devices) {
  const auto is_new = [&](c10::Device device) { return device != except && std::ranges::count(devices, device) == 0; };
  if (const auto streams = streams_that_copied(storage.data_ptr())) {
    for (const c10::Stream stream : *streams) {
      if (is_new(stream.device()) && !Lane::is_transfer_stream(stream)) devices.push_back(stream.device());
    }
    return;
  }
  for (const Lane* lane : known) {
    if (is_new(lane->device) && lane->is_pinned(storage.data())) devices.push_back(lane->device);
  }
}

}  // namespace ferry::core
