// Operators that torch picks for an accelerator and for which the CPU's kernel is missing or will not do.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/histc.h>
#include <ATen/ops/native_dropout_native.h>

#include "sim/backend/alias.h"
#include "sim/backend/backend.h"

namespace ferry::sim {
namespace {

using MaybeTensor = std::optional<at::Tensor>;

at::Tensor with_bias(const at::Tensor& gates, const MaybeTensor& bias) {
  return bias && bias->defined() ? gates.add(*bias) : gates;
}

// The last result of either cell is a workspace for its fused backward, which is never called here.
std::tuple<at::Tensor, at::Tensor, at::Tensor> lstm_cell(const at::Tensor& input_gates, const at::Tensor& hidden_gates,
                                                         const at::Tensor& cell, const MaybeTensor& input_bias,
                                                         const MaybeTensor& hidden_bias) {
  const auto gates = with_bias(input_gates, input_bias).add(with_bias(hidden_gates, hidden_bias)).chunk(4, 1);
  const at::Tensor next_cell = gates[1].sigmoid().mul(cell).add(gates[0].sigmoid().mul(gates[2].tanh()));
  return {gates[3].sigmoid().mul(next_cell.tanh()), next_cell, cell.new_empty({0})};
}

std::tuple<at::Tensor, at::Tensor> gru_cell(const at::Tensor& input_gates, const at::Tensor& hidden_gates,
                                            const at::Tensor& hidden, const MaybeTensor& input_bias,
                                            const MaybeTensor& hidden_bias) {
  const auto from_input = with_bias(input_gates, input_bias).chunk(3, 1);
  const auto from_hidden = with_bias(hidden_gates, hidden_bias).chunk(3, 1);
  const at::Tensor reset = from_input[0].add(from_hidden[0]).sigmoid();
  const at::Tensor update = from_input[1].add(from_hidden[1]).sigmoid();
  const at::Tensor candidate = from_input[2].add(reset.mul(from_hidden[2])).tanh();
  return {hidden.sub(candidate).mul(update).add(candidate), hidden.new_empty({0})};
}

// CUDA's kernel counts integers too, and mixtures of experts rely on that.
at::Tensor histc_of_any_dtype(const at::Tensor& values, int64_t bins, const at::Scalar& min, const at::Scalar& max) {
  const at::Tensor floats = values.is_floating_point() ? values : values.to(at::kDouble);
  at::Tensor counts = floats.new_empty({0});
  return at::histc_out(counts, floats, bins, min, max).to(values.scalar_type());
}

// Serves `mm` and its like with an `out_dtype`, which only CUDA has. It calls the plain product on widened operands.
void product_with_out_dtype(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  std::vector<c10::IValue> actuals = torch::jit::pop(*stack, formals.size());
  const at::Tensor out = formals.back().is_out() ? torch::jit::pop(actuals).toTensor() : at::Tensor();
  const auto dtype = std::ranges::find_if_not(actuals, &c10::IValue::isTensor);  // the operands come before it
  for (auto operand = actuals.begin(); operand != dtype; ++operand)
    *operand = operand->toTensor().to(dtype->toScalarType());
  actuals.erase(dtype);
  c10::Dispatcher::singleton().findSchemaOrThrow(op.schema().name().c_str(), "").callBoxed(actuals);
  const at::Tensor& product = actuals.front().toTensor();
  stack->emplace_back(out.defined() ? out.resize_(product.sizes()).copy_(product) : product);
}

// `Module::to` assigns to each parameter's `.data`. Torch allows that only between the back ends that it knows.
bool may_take_data(const at::Tensor& self, const at::Tensor& from) {
  const auto is_dense_here = [](const at::Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Dense) && (tensor.is_cpu() || is_simulated(tensor));
  };
  return (is_dense_here(self) && is_dense_here(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

void register_composites(torch::Library& aten, torch::Library& autograd) {
  // Also registered for the autograd key, so that autograd differentiates the operators that they call.
  for (torch::Library* library : {&aten, &autograd}) {
    library->impl("_thnn_fused_lstm_cell", TORCH_FN(lstm_cell));
    library->impl("_thnn_fused_gru_cell", TORCH_FN(gru_cell));
    library->impl("_has_compatible_shallow_copy_type", TORCH_FN(may_take_data));
  }
  // It takes no generator, so on aliases it would draw from the host's. On device tensors it draws from the device's.
  aten.impl("native_dropout", TORCH_FN(at::native::native_dropout_cpu));
  aten.impl("histc", TORCH_FN(histc_of_any_dtype));
  for (const char* name : {"mm.dtype", "mm.dtype_out", "bmm.dtype", "bmm.dtype_out", "addmm.dtype", "addmm.dtype_out",
                           "baddbmm.dtype", "baddbmm.dtype_out"}) {
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<product_with_out_dtype>());
  }
}

}  // namespace ferry::sim
