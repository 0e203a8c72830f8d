// Tensors built directly on storage, which costs a fraction of going through the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/device/event.h"

namespace ferry::core {

inline constexpr size_t kAlignment = 256;
inline constexpr c10::DispatchKeySet kHostKeys(c10::DispatchKey::CPU);

constexpr size_t align_up(size_t bytes, size_t alignment = kAlignment) {
  return (bytes + alignment - 1) / alignment * alignment;
}

// A byte offset into a storage, which it borrows, with the dispatch keys of that device.
struct Place {
  const c10::Storage& storage;
  c10::DispatchKeySet keys;
  size_t offset = 0;  // in bytes

  Place operator+(size_t bytes) const { return {storage, keys, offset + bytes}; }
};

// Where the first element of a tensor on `lane`'s device lies.
Place place_of(const at::Tensor& tensor, const Lane& lane);

// Memory from the pool of the current stream. The caller holds a guard for the lane's device.
c10::Storage allocate_device(const Lane& lane, size_t bytes);
// Whether an allocator has thrown this for a lack of memory. A pluggable one does not use torch's error.
bool is_out_of_memory(const std::exception& error);
// Ordinary host memory. If `aligned`, it starts at a multiple of kAlignment.
c10::Storage allocate_host(size_t bytes, bool aligned);
// Pinned memory for a result, from torch's cache of it.
c10::Storage allocate_pinned(const Lane& lane, size_t bytes);
// Host memory that the caller keeps alive.
c10::Storage borrow_host(const void* memory, size_t bytes);

// A CPU tensor that begins `offset` bytes into `storage`.
at::Tensor host_tensor(c10::Storage storage, at::ScalarType dtype, size_t offset, at::IntArrayRef sizes,
                       at::IntArrayRef strides);

// A tensor with the shape and the strides that `Tensor.to` would give `source`.
at::Tensor shaped_like(const at::Tensor& source, at::ScalarType dtype, c10::Storage storage, c10::DispatchKeySet keys,
                       size_t offset = 0);

// A one-dimensional tensor over `bytes` at `place`, for the engine's own copies. Make it and use it under
// c10::InferenceMode, where it needs no version counter and skips the autograd kernels.
at::Tensor flat_alias(const Place& place, size_t bytes, at::ScalarType dtype = at::kByte);

// Queues a copy between two devices, or a device and pinned memory, on the current stream. The host does not wait, and
// the source stays unchanged until the stream has passed the copy.
void queue_copy(const Place& to, const Place& from, size_t bytes);
// The same within one device. It crosses no link, so `stats` does not count it.
void queue_copy_on_device(const Place& to, const Place& from, size_t bytes);

}  // namespace ferry::core
