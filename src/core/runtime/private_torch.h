// The engine's calls into torch's `impl` namespaces and underscored operators. Look here first when a new release of
// torch breaks the build.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/ops/_foreach_copy_ops.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/graph_task.h>

#include <optional>

namespace ferry::core {

// A device type's streams, events and current device.
using Backend = c10::impl::DeviceGuardImplInterface;
inline bool has_backend(c10::DeviceType type) { return c10::impl::hasDeviceGuardImpl(type); }
inline const Backend& backend_of(c10::DeviceType type) { return *c10::impl::getDeviceGuardImpl(type); }

using ExcludeDispatchKeyGuard = c10::impl::ExcludeDispatchKeyGuard;

// Hides the thread's dispatch modes, tracers and function transforms while it lives.
class NoDispatchModesGuard {
  c10::impl::ForceDispatchKeyGuard guard_{c10::default_included_set, c10::default_excluded_set};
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

// Takes the calling thread out of the profile that it is part of.
inline void leave_profiler() {
  at::clearThreadLocalCallbacks();
  c10::ThreadLocalDebugInfo::_forceCurrentDebugInfo(nullptr);
}

// Frees the storage's memory, and makes any later read of its data pointer an error with the message `reason`.
inline void forbid_data_access(const c10::Storage& storage, std::string reason) {
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(reason));
}

}  // namespace ferry::core
