// Every operator without a kernel of its own runs the CPU's.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <set>
#include <string_view>

#include "sim/backend/backend.h"
#include "sim/backend/cpu_call.h"

namespace ferry::sim {
namespace {

// Whether indexing makes the host wait: to count a mask's elements, or to upload indices that are on the host.
bool indices_need_wait(c10::ArrayRef<c10::IValue> indices) {
  return std::ranges::any_of(indices, [](const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return false;
    const at::Tensor& index = value.toTensor();
    return index.is_cpu() ? index.dim() > 0 : index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
  });
}

// CUDA turns the assignment of a number through one mask into masked_fill_. On sim the number has become a tensor on
// the device by now.
bool is_masked_fill(c10::ArrayRef<c10::IValue> arguments) {
  const at::Tensor& values = arguments[2].toTensor();
  const auto is_index = [](const c10::IValue& index) { return index.isTensor() && index.toTensor().defined(); };
  const auto is_mask = [&](const c10::IValue& index) {
    return is_index(index) && is_simulated(index.toTensor()) && indices_need_wait(index);
  };
  const auto indices = arguments[1].toListRef();
  return values.numel() == 1 && (values.is_cpu() || (values.is_privateuseone() && values.dim() == 0)) &&
         !arguments[3].toBool() && std::ranges::count_if(indices, is_index) == 1 &&
         std::ranges::any_of(indices, is_mask);
}

// Whether the host needs the device's values to go on, as for the size of nonzero's result.
bool makes_host_wait(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = op.schema().name();
  if (name == "aten::index") return indices_need_wait(arguments[1].toListRef());
  if (name == "aten::_index_put_impl_")
    return indices_need_wait(arguments[1].toListRef()) && !is_masked_fill(arguments);
  if (name == "aten::repeat_interleave") return arguments.back().isNone();  // No output_size was given.
  // These wait too, though torch does not tag them.
  // clang-format off
  static const std::set<std::string_view> untagged{
      "aten::_linalg_svd", "aten::_linalg_eigh", "aten::linalg_eig", "aten::_coalesce", "aten::_to_sparse",
      "aten::_to_sparse_csr", "torchvision::nms"};
  // clang-format on
  return untagged.contains(name) || op.hasTag(at::Tag::dynamic_output_shape) ||
         op.hasTag(at::Tag::data_dependent_output);
}

}  // namespace

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const bool waits = makes_host_wait(op, torch::jit::last(*stack, op.schema().arguments().size()));
  CpuCall call(op, *stack);
  call.run();
  if (waits) c10::impl::getDeviceGuardImpl(call.device().type())->getStream(call.device()).synchronize();
}

void register_fallback(torch::Library& aten) {
  new_library("_", c10::DispatchKey::PrivateUse1).fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  // These have generic kernels, which take precedence over a fallback and refuse a custom back end, round
  // differently from the CPU, warn that their own output was resized, or wait twice.
  for (const char* name : {"convolution", "_convolution", "convolution_backward", "native_layer_norm",
                           "native_group_norm", "addr", "mse_loss", "smooth_l1_loss", "index.Tensor"}) {
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  }
}

}  // namespace ferry::sim
