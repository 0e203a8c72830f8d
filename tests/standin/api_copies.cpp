// Entry points that copy and fill. The addresses alone decide the direction.
#include <algorithm>
#include <cstring>
#include <vector>

#include "runtime.h"

namespace standin {
namespace {

// The host's share of an upload from pageable memory: the driver passes every byte through a buffer of its own.
void pass_through_driver_buffer(const std::byte* source, size_t bytes) {
  static auto& buffer = *new std::vector<std::byte>(size_t{2} << 20U);
  for (size_t done = 0; done < bytes; done += buffer.size()) {
    std::memcpy(buffer.data(), source + done, std::min(buffer.size(), bytes - done));
  }
}

}  // namespace

STANDIN_API Status cudaMemcpyAsync(void* to, const void* from, size_t bytes, int /*kind*/, void* handle) {
  Call call;
  Stream& stream = call->use_stream(handle);
  const AddressSpace& memory = call->memory;
  const bool from_host = !memory.is_device(from);
  const bool to_host = !memory.is_device(to);
  const bool from_pageable = from_host && memory.pinned.containing(from) == nullptr;
  const bool to_pageable = to_host && memory.pinned.containing(to) == nullptr;

  Counters& counters = call->counters;
  ++(from_host ? counters.h2d : to_host ? counters.d2h : counters.d2d);
  counters.bytes += static_cast<int64_t>(bytes);
  if (from_pageable || to_pageable) ++counters.pageable;
  if (!stream.is_default) ++counters.side_copies;

  std::byte* target = memory.bytes_at(to);
  const std::byte* source = memory.bytes_at(from);
  if (to_pageable) {
    call.wait(stream.end());
    std::memmove(target, source, bytes);
  } else if (call->drops_device_work()) {
    if (from_pageable) pass_through_driver_buffer(source, bytes);
  } else if (from_pageable) {
    call->timeline.queue(stream, [target, taken = std::vector(source, source + bytes)] {
      std::copy(taken.begin(), taken.end(), target);
    });
  } else {
    call->timeline.queue(stream, [=] { std::memmove(target, source, bytes); });
  }
  return kSuccess;
}

STANDIN_API Status cudaMemcpyPeerAsync(void* to, int /*to_device*/, const void* from, int /*from_device*/, size_t bytes,
                                       void* stream) {
  return cudaMemcpyAsync(to, from, bytes, /*kind=*/0, stream);
}

STANDIN_API Status cudaMemsetAsync(void* address, int value, size_t bytes, void* handle) {
  const Call call;
  Stream& stream = call->use_stream(handle);
  std::byte* target = call->memory.bytes_at(address);
  if (!call->drops_device_work()) call->timeline.queue(stream, [=] { std::memset(target, value, bytes); });
  return kSuccess;
}

}  // namespace standin
