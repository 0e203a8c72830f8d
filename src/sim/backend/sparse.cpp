// Sparse tensors can be built, moved and taken apart on sim. A sparse tensor consists of dense ones, and the CPU's
// kernels for these operators only rearrange those, so they work unchanged.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include "sim/backend/backend.h"

namespace ferry::sim {
namespace {

// The device that the call names, or else that of its first tensor.
c10::Device device_of_call(c10::ArrayRef<c10::IValue> arguments) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice()) return argument.toDevice();
  }
  return arguments[0].isTensor() ? arguments[0].toTensor().device() : c10::Device(at::kCPU);
}

template <c10::DispatchKey kCpuKey>
void run_cpu_kernel_as_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::DeviceGuard guard(device_of_call(torch::jit::last(*stack, op.schema().arguments().size())));
  op.redispatchBoxed(c10::DispatchKeySet(kCpuKey), stack);
}

void refuse_sparse(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "sim cannot run ", op.operator_name(),
                              " on sparse tensors, which it can only build, copy and take apart");
}

template <c10::DispatchKey kCpuKey>
void register_layout(c10::DispatchKey key, std::initializer_list<const char*> names) {
  torch::Library& aten = new_library("aten", key);
  for (const auto& group :
       {names, {"empty.memory_format", "empty_like", "copy_", "clone", "sparse_dim", "dense_dim", "_nnz", "values"}}) {
    for (const char* name : group) {
      aten.impl(name, torch::CppFunction::makeFromBoxedFunction<run_cpu_kernel_as_is<kCpuKey>>());
    }
  }
  new_library("_", key).fallback(torch::CppFunction::makeFromBoxedFunction<refuse_sparse>());
}

}  // namespace

void register_sparse() {
  register_layout<c10::DispatchKey::SparseCPU>(
      c10::DispatchKey::SparsePrivateUse1,
      {"_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "sparse_resize_",
       "sparse_resize_and_clear_", "resize_as_sparse_", "copy_sparse_to_sparse_", "_indices", "_values", "indices",
       "is_coalesced", "_coalesced_", "_dimI", "_dimV"});
  register_layout<c10::DispatchKey::SparseCsrCPU>(
      c10::DispatchKey::SparseCsrPrivateUse1,
      {"crow_indices", "col_indices", "ccol_indices", "row_indices", "resize_", "resize_as_sparse_"});
}

}  // namespace ferry::sim
