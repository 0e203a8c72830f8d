// The parts that `enable` registers with torch. None of them is ever unregistered.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>
#include <torch/library.h>

namespace ferry::sim {

void register_allocators();
void register_guard();
void register_hooks();
void register_tensor_basics(torch::Library& aten);
void register_copies(torch::Library& aten);
void register_fallback(torch::Library& aten);
void register_composites(torch::Library& aten, torch::Library& autograd);
void register_sparse();
void register_autocast();
void register_collectives(c10::DispatchKey key);

// Kernels that the cuda front end shares.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack);
void copy_within_device(const at::Tensor& to, const at::Tensor& from);
void foreach_copy(at::TensorList to, at::TensorList from, bool non_blocking);
at::Scalar read_item(const at::Tensor& self);

// Silences, for its lifetime, torch's warning that a kernel is being replaced.
class ReplacingKernels final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

// A library of kernels for `key` that lives for ever. The namespace "_" is for fallbacks.
inline torch::Library& new_library(const char* name_space, c10::DispatchKey key) {
  static auto* const libraries = new std::vector<std::unique_ptr<torch::Library>>;
  return *libraries->emplace_back(
      std::make_unique<torch::Library>(torch::Library::IMPL, name_space, key, __FILE__, __LINE__));
}

// Autograd counts the devices once, in the first backward pass.
bool autograd_has_started();

c10::DeviceAllocator* device_allocator();
// Notes a non-blocking copy in the block of `host_memory`, if that is pinned.
void note_copy_on_stream(const c10::Storage& host_memory, c10::Stream stream);
// Keeps the contents, copying them on the current stream.
void resize_storage(const c10::Storage& storage, size_t nbytes);

const at::Generator& default_generator(c10::DeviceIndex device);
at::Generator new_generator(c10::DeviceIndex device);
// The CPU generator from which one kernel draws in place of `generator`, by default the device's.
at::Generator cpu_generator(const std::optional<at::Generator>& generator, c10::Device device);

}  // namespace ferry::sim
