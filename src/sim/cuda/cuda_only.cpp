#include "sim/cuda/cuda_only.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "sim/backend/backend.h"

namespace ferry::sim {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

// CUDA's softmax can read half precision and write float32. Its arguments are (self, dim, half_to_float).
void softmax_of_half(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (c10::IValue& half_to_float = stack->back(); half_to_float.toBool()) {
    c10::IValue& self = torch::jit::peek(*stack, 0, 3);
    self = self.toTensor().to(at::kFloat);
    half_to_float = false;
  }
  run_on_cpu(op, stack);
}

// Its arguments are (grad_output, output, dim, input_dtype).
void softmax_backward_to_half(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::ScalarType dtype = stack->back().toScalarType();
  stack->back() = torch::jit::peek(*stack, 0, 4).toTensor().scalar_type();
  run_on_cpu(op, stack);
  stack->back() = stack->back().toTensor().to(dtype);
}

// Runs an operator as it is defined for devices without a fused kernel, so that autograd differentiates the steps.
void run_unfused(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// The five steps of SyncBatchNorm follow. They compute in at least float32, per channel.

at::Tensor widened(const at::Tensor& tensor) { return tensor.to(c10::promoteTypes(tensor.scalar_type(), at::kFloat)); }

at::DimVector all_but_channels(const at::Tensor& input) {
  at::DimVector dims{0};
  for (int64_t dim = 2; dim < input.dim(); ++dim) dims.push_back(dim);
  return dims;
}

// One value per channel, shaped to broadcast against `input`.
at::Tensor per_channel(const at::Tensor& values, const at::Tensor& input) {
  at::DimVector shape(input.dim(), 1);
  shape[1] = -1;
  return values.reshape(shape);
}

bool is_given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

std::tuple<at::Tensor, at::Tensor> local_stats(const at::Tensor& input, double eps) {
  const at::Tensor values = widened(input);
  const at::DimVector dims = all_but_channels(input);
  return {values.mean(dims), values.var(dims, /*unbiased=*/false).add(eps).rsqrt()};
}

// `means` and `invstds` have a row per rank.
std::tuple<at::Tensor, at::Tensor> gathered_stats(const at::Tensor& /*input*/, const at::Tensor& means,
                                                  const at::Tensor& invstds, const OptionalTensor& running_mean,
                                                  const OptionalTensor& running_var, double momentum, double eps,
                                                  const at::Tensor& counts) {
  const at::Tensor weights = widened(counts).unsqueeze(1), total = weights.sum();
  const at::Tensor mean = means.mul(weights).sum(0).div(total);
  const at::Tensor squares = invstds.pow(-2).sub(eps).add(means.sub(mean).square()).mul(weights).sum(0);
  if (is_given(running_mean)) running_mean->mul_(1 - momentum).add_(mean, momentum);
  if (is_given(running_var)) running_var->mul_(1 - momentum).add_(squares.div(total.sub(1)), momentum);
  return {mean, squares.div(total).add(eps).rsqrt()};
}

at::Tensor normalize(const at::Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                     const at::Tensor& mean, const at::Tensor& invstd, double /*eps*/) {
  const at::Tensor scale = is_given(weight) ? invstd.mul(*weight) : invstd;
  const at::Tensor scaled = input.sub(per_channel(mean, input)).mul(per_channel(scale, input));
  return (is_given(bias) ? scaled.add(per_channel(*bias, input)) : scaled).to(input.scalar_type());
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> reduce_gradients(
    const at::Tensor& grad, const at::Tensor& input, const at::Tensor& mean, const at::Tensor& invstd,
    const OptionalTensor& weight, bool /*for_input*/, bool /*for_weight*/, bool /*for_bias*/) {
  const at::DimVector dims = all_but_channels(input);
  const at::Tensor sum = widened(grad).sum(dims), centered = grad.mul(input.sub(per_channel(mean, input))).sum(dims);
  const at::ScalarType dtype = (is_given(weight) ? *weight : sum).scalar_type();
  return {sum, centered, centered.mul(invstd).to(dtype), sum.to(dtype, /*non_blocking=*/false, /*copy=*/true)};
}

at::Tensor input_gradient(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& mean,
                          const at::Tensor& invstd, const OptionalTensor& weight, const at::Tensor& sum,
                          const at::Tensor& centered, const at::Tensor& counts) {
  const auto spread = [&](const at::Tensor& values) { return per_channel(values, input); };
  const at::Tensor total = counts.sum();
  const at::Tensor projection = input.sub(spread(mean)).mul(spread(centered.mul(invstd.square()).div(total)));
  const at::Tensor scale = is_given(weight) ? invstd.mul(*weight) : invstd;
  return grad.sub(spread(sum.div(total))).sub(projection).mul(spread(scale)).to(input.scalar_type());
}

}  // namespace

void register_cuda_only(torch::Library& aten, torch::Library& autograd) {
  for (const char* name : {"_softmax", "_log_softmax"}) {
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<softmax_of_half>());
  }
  for (const char* name : {"_softmax_backward_data", "_log_softmax_backward_data"}) {
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<softmax_backward_to_half>());
  }
  for (torch::Library* library : {&aten, &autograd}) {
    library->impl("_fused_rms_norm", torch::CppFunction::makeFromBoxedFunction<run_unfused>());
  }
  aten.impl("batch_norm_stats", TORCH_FN(local_stats));
  aten.impl("batch_norm_gather_stats_with_counts", TORCH_FN(gathered_stats));
  aten.impl("batch_norm_elemt", TORCH_FN(normalize));
  aten.impl("batch_norm_backward_reduce", TORCH_FN(reduce_gradients));
  aten.impl("batch_norm_backward_elemt", TORCH_FN(input_gradient));
}

}  // namespace ferry::sim
