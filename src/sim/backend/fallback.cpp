// Every operator without a kernel of its own runs the CPU's.
#include <algorithm>

#include "sim/backend/backend.h"
#include "sim/backend/cpu_call.h"
#include "sim/model/streams.h"

namespace ferry::sim {
namespace {

// Whether the host needs the device's values to go on, as for the size of nonzero's result.
bool makes_host_wait(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  if (!op.hasTag(at::Tag::dynamic_output_shape) && !op.hasTag(at::Tag::data_dependent_output)) return false;
  if (op.schema().name() == "aten::repeat_interleave") return stack.back().isNone();  // No output_size was given.
  if (op.schema().name() != "aten::index") return true;
  const auto indices = stack[stack.size() - op.schema().arguments().size() + 1].toListRef();
  return std::any_of(indices.begin(), indices.end(), [](const c10::IValue& index) {
    return index.isTensor() && index.toTensor().defined() && index.toTensor().is_privateuseone() &&
           index.toTensor().scalar_type() == at::kBool;
  });
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const bool waits = makes_host_wait(op, *stack);
  CpuCall call(op, *stack);
  call.run();
  if (waits) synchronize_current_stream(call.device());
}

}  // namespace

void register_fallback(torch::Library& aten) {
  new_library("_", c10::DispatchKey::PrivateUse1).fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  // These have generic kernels, which take precedence over a fallback and either refuse a custom back end or round
  // differently from the CPU.
  for (const char* name :
       {"convolution", "_convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "addr"}) {
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  }
}

}  // namespace ferry::sim
