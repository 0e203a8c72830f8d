// Autocast with CUDA's policies: the operators that it casts there are cast here.
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>
#include <string_view>

#include "sim/backend/backend.h"
#include "sim/backend/map_tensors.h"
#include "sim/model/machine.h"

// From ATen/autocast_mode.h, which includes every operator's header.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace ferry::sim {
namespace {

enum class Precision { kLower, kFloat, kWidest };

template <Precision kPrecision>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const std::span arguments(stack->end() - std::ssize(op.schema().arguments()), stack->end());
  at::ScalarType dtype = kPrecision == Precision::kFloat ? at::kFloat : at::autocast::get_autocast_dtype(kSim);
  if (kPrecision == Precision::kWidest) {
    for (const c10::IValue& argument : arguments) {
      map_tensors(argument, [&](const at::Tensor& tensor) {
        if (tensor.is_privateuseone() && tensor.scalar_type() == at::kFloat) dtype = at::kFloat;
        return tensor;
      });
    }
  }
  for (c10::IValue& argument : arguments) {
    argument =
        map_tensors(argument, [&](const at::Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kSim); });
  }
  op.callBoxed(stack);
}

torch::CppFunction autocast_kernel(std::string_view name) {
  // clang-format off
  static const std::set<std::string_view> lower{
      "_convolution", "convolution", "conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d",
      "conv_transpose3d", "addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "chain_matmul", "einsum", "linear",
      "linalg_multi_dot", "linalg_vecdot", "matmul", "mm", "mv", "prelu", "scaled_dot_product_attention", "gru_cell",
      "lstm_cell", "rnn_relu_cell", "rnn_tanh_cell", "_thnn_fused_gru_cell", "_thnn_fused_lstm_cell"};
  static const std::set<std::string_view> widest{
      "addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "grid_sampler", "index_put", "scatter_add",
      "tensordot"};
  // clang-format on
  if (lower.contains(name)) return torch::CppFunction::makeFromBoxedFunction<cast_and_call<Precision::kLower>>();
  if (widest.contains(name)) return torch::CppFunction::makeFromBoxedFunction<cast_and_call<Precision::kWidest>>();
  return torch::CppFunction::makeFromBoxedFunction<cast_and_call<Precision::kFloat>>();
}

}  // namespace

void register_autocast() {
  constexpr std::string_view kPrefix = "aten::";
  new_library("_", c10::DispatchKey::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());
  torch::Library& aten = new_library("aten", c10::DispatchKey::AutocastPrivateUse1);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with(kPrefix) && op->hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA)) {
      aten.impl(c10::toString(name).c_str(), autocast_kernel(std::string_view(name.name).substr(kPrefix.size())));
    }
  }
}

}  // namespace ferry::sim
