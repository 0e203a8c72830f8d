// The operators that make a tensor or change what it points at, and compute nothing.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>

#include "sim/backend/backend.h"
#include "sim/model/machine.h"

namespace ferry::sim {
namespace {

constexpr c10::DispatchKeySet kSimKeys(c10::DispatchKey::PrivateUse1);

c10::Device target(std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return device.value_or(c10::Device(kSim));
}

at::Tensor sim_empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                     std::optional<c10::Device> device, std::optional<bool> pin_memory,
                     std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(target(device, pin_memory));
  return at::detail::empty_generic(sizes, device_allocator(), kSimKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor sim_empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                             std::optional<at::Layout> /*layout*/, std::optional<c10::Device> device,
                             std::optional<bool> pin_memory) {
  const c10::DeviceGuard guard(target(device, pin_memory));
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), kSimKeys, c10::dtype_or_default(dtype));
}

// Called ahead of the CPU's kernels, which would grow the storage out of stream order. No strides means contiguous.
void make_room(const c10::Storage& storage, c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset,
               size_t itemsize) {
  at::detail::check_size_nonnegative(sizes);
  if (c10::multiply_integers(sizes) == 0 || offset < 0) return;
  const size_t needed = strides.empty() ? at::detail::computeStorageNbytesContiguous(sizes, itemsize, offset)
                                        : at::detail::computeStorageNbytes(sizes, strides, itemsize, offset);
  if (needed > storage.nbytes()) resize_storage(storage, needed);
}

const at::Tensor& sim_resize(const at::Tensor& self, c10::IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  if (self.sizes() != sizes || format) make_room(self.storage(), sizes, {}, self.storage_offset(), self.itemsize());
  return at::native::resize_(self, sizes, format);
}

at::Tensor& sim_set_storage(at::Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes,
                            c10::IntArrayRef strides) {
  if (storage.device() == self.device()) make_room(storage, sizes, strides, offset, self.itemsize());
  return at::native::set_storage_cpu_(self, std::move(storage), offset, sizes, strides);
}

at::Tensor& sim_set_empty(at::Tensor& self) {
  const c10::DeviceGuard guard(self.device());
  return sim_set_storage(self, c10::Storage(c10::Storage::use_byte_size_t(), 0, device_allocator(), true), 0, {0}, {});
}

void sim_record_stream(at::Tensor& self, c10::Stream stream) {
  device_allocator()->recordStream(self.storage().data_ptr(), stream);
}

}  // namespace

void register_tensor_basics(torch::Library& aten) {
  aten.impl("empty.memory_format", TORCH_FN(sim_empty));
  aten.impl("empty_strided", TORCH_FN(sim_empty_strided));
  aten.impl("resize_", TORCH_FN(sim_resize));
  aten.impl("record_stream", TORCH_FN(sim_record_stream));
  aten.impl("set_", TORCH_FN(sim_set_empty));
  aten.impl("set_.source_Storage_storage_offset", TORCH_FN(sim_set_storage));
  aten.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, c10::Storage)>(at::native::set_));
  aten.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  aten.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  aten.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  aten.impl("view", TORCH_FN(at::native::view));
  aten.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  aten.impl("unfold", TORCH_FN(at::native::unfold));
  aten.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  aten.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
}

}  // namespace ferry::sim
