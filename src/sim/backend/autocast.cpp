// Autocast with CUDA's policies: the operators that it casts there are cast here.
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>
#include <string_view>

#include "sim/backend/backend.h"
#include "sim/backend/map_tensors.h"
#include "sim/model/machine.h"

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
#define FERRY_OPERATOR_NAME(name, ...) #name,
  static const std::set<std::string_view> lower{AT_FORALL_LOWER_PRECISION_FP(FERRY_OPERATOR_NAME)};
  static const std::set<std::string_view> widest{AT_FORALL_PROMOTE(FERRY_OPERATOR_NAME)};
#undef FERRY_OPERATOR_NAME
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
