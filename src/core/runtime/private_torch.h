// The engine's calls into torch's `impl` namespaces and underscored operators. Look here first when a new release of
// torch breaks the build.
#pragma once

#include <ATen/MapAllocator.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/_foreach_copy_ops.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/thread_name.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/headeronly/version.h>
#include <unistd.h>

#include <cstring>
#include <optional>

// From <ATen/autocast_mode.h>, which includes all of torch's operators and so takes longer to compile than any other.
namespace at::autocast {
TORCH_API void set_autocast_cache_enabled(bool enabled);
}

namespace ferry::core {

// A device type's streams, events and current device.
using Backend = c10::impl::DeviceGuardImplInterface;
inline bool has_backend(c10::DeviceType type) { return c10::impl::hasDeviceGuardImpl(type); }
inline const Backend& backend_of(c10::DeviceType type) { return *c10::impl::getDeviceGuardImpl(type); }

using ExcludeDispatchKeyGuard = c10::impl::ExcludeDispatchKeyGuard;

// Whether `share_memory_` was called on it in a process that this one was forked from. Torch names the file after that.
inline bool was_shared_before_fork(const c10::Storage& storage) {
  const at::MapAllocator* file = at::MapAllocator::fromDataPtr(storage.data_ptr());
  const std::string_view name = file == nullptr ? "" : file->filename();
  return name.starts_with("/torch_") && !name.starts_with(c10::str("/torch_", getpid(), "_"));
}

// Hides the thread's dispatch modes, tracers and function transforms while it lives.
class NoDispatchModesGuard {
  c10::impl::ForceDispatchKeyGuard guard_{c10::default_included_set, c10::default_excluded_set};
};

// While it lives, the operators on this thread are the engine's own. They reach no mode, transform or autocast of the
// caller's, record no gradients, and make no inference tensors.
class EngineOperatorsGuard {
 public:
  EngineOperatorsGuard() {
    ++depth();
    if (Modes::any_modes_set()) {
      modes_ = Modes::get_state();
      Modes::set_state({});
    }
  }
  EngineOperatorsGuard(const EngineOperatorsGuard&) = delete;
  EngineOperatorsGuard& operator=(const EngineOperatorsGuard&) = delete;
  ~EngineOperatorsGuard() {
    if (modes_) Modes::set_state(std::move(*modes_));
    --depth();
  }

  static bool is_active() { return depth() > 0; }

 private:
  using Modes = c10::impl::TorchDispatchModeTLS;

  static int& depth() {
    thread_local int guards = 0;
    return guards;
  }

  std::optional<Modes> modes_;
  c10::InferenceMode versioned_{false};
  c10::NoGradGuard no_grad_;
  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set, c10::default_excluded_set};
};

// Whether a dispatch mode, a tracer or a function transform is active on this thread.
inline bool has_dispatch_modes() {
  const c10::DispatchKeySet extra = c10::impl::tls_local_dispatch_key_set().included_ - c10::default_included_set;
  return !extra.empty() || c10::impl::TorchDispatchModeTLS::any_modes_set();
}

inline void foreach_copy(at::TensorList to, at::TensorList from) {
  at::_ops::_foreach_copy_::call(to, from, /*non_blocking=*/false);
}

// Whether `stream` is capturing a graph; empty in releases whose c10 cannot tell.
template <class Stream>
std::optional<bool> stream_is_capturing(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {
    return std::nullopt;
  }
}

inline bool is_in_backward() { return torch::autograd::get_current_graph_task_id() >= 0; }

// Whether this thread is running a backward that does not retain its graph.
inline bool is_in_final_backward() { return !torch::autograd::get_current_graph_task_keep_graph(); }

// Whether nothing else holds the storage. Once Python has seen a storage, its Python object stays with it, and holds it
// in turn. This may take the GIL.
inline bool is_sole_owner(const c10::Storage& storage) {
  const size_t owners = storage.use_count();
  return owners == 1 || (owners == 2 && storage.unsafeGetStorageImpl()->pyobj_slot()->has_unique_reference());
}

inline bool is_sole_owner(const at::Tensor& tensor) {
  const size_t owners = tensor.use_count();
  return owners == 1 || (owners == 2 && tensor.unsafeGetTensorImpl()->pyobj_slot()->has_unique_reference());
}

// The streams on which non-blocking copies have read or written a block of torch's pinned allocator since it was handed
// out. Empty for any other memory. A back end's own stream class, which the block holds, only wraps a c10::Stream.
inline std::optional<c10::SmallVector<c10::Stream, 2>> streams_that_copied(const c10::DataPtr& memory) {
  if (memory.get_context() == nullptr || memory.get_context() == memory.get()) return std::nullopt;
  for (const c10::DeviceType type : {c10::kCUDA, c10::kXPU, c10::kPrivateUse1}) {
    at::HostAllocator* allocator = at::getHostAllocator(type);
    if (allocator == nullptr || std::strstr(typeid(*allocator).name(), "CachingHostAllocator") == nullptr) continue;
    if (allocator->allocate(0).get_deleter() != memory.get_deleter()) continue;
    auto& block = *static_cast<at::HostBlock<c10::Stream>*>(memory.get_context());
    if (block.ptr_ != memory.get()) break;
    const std::scoped_lock lock(block.mutex_);
    return c10::SmallVector<c10::Stream, 2>(block.streams_.begin(), block.streams_.end());
  }
  return std::nullopt;
}

// Whether this is the thread on which a DataLoader with `pin_memory=True` receives and pins its batches.
inline bool is_pin_memory_thread() { return c10::getThreadName() == "pt_data_pin"; }

// Whether it is the operator through which `Tensor.pin_memory` makes its copy.
inline bool is_pinning_operator(std::string_view name) { return name == "aten::_pin_memory"; }

// Whether a profiler scope of this name is the `__next__` of a DataLoader with workers, torch's or torchdata's.
inline bool is_step_of_worker_loader(std::string_view scope) {
  return scope.starts_with("enumerate(DataLoader)#") && scope.ends_with("MultiProcessingDataLoaderIter.__next__");
}

// Takes the calling thread out of the profile that it is part of.
inline void leave_profiler() {
  at::clearThreadLocalCallbacks();
  c10::ThreadLocalDebugInfo::_forceCurrentDebugInfo(nullptr);
}

// Frees the storage's memory, and makes any later read of its data pointer an error with the message `reason`.
inline void forbid_data_access(c10::StorageImpl& storage, std::string reason) {
  storage.set_data_ptr_noswap(c10::DataPtr(nullptr, storage.device()));
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(reason));
}

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 12
// These releases cannot take that back. An explicit instantiation may name their private flag.
inline void allow_data_access(c10::StorageImpl& storage);
template <bool c10::StorageImpl::* kIsForbidden>
struct DataAccess {
  friend void allow_data_access(c10::StorageImpl& storage) { storage.*kIsForbidden = false; }
};
template struct DataAccess<&c10::StorageImpl::throw_on_immutable_data_ptr_>;
#else
inline void allow_data_access(c10::StorageImpl& storage) { storage.clear_data_ptr_access_error_msg_(); }
#endif

// Whether Python code has a reference to the tensor. This may take the GIL.
inline bool is_held_by_python(const c10::TensorImpl& tensor) {
  return tensor.pyobj_slot()->load_pyobj() != nullptr && !tensor.pyobj_slot()->has_unique_reference();
}

}  // namespace ferry::core
