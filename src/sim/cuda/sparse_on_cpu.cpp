#include "sim/cuda/sparse_on_cpu.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>
#include <string_view>

#include "sim/backend/backend.h"

namespace ferry::sim {
namespace {

// These only build, copy or take apart a sparse tensor, so torch's own kernels work.
bool only_rearranges(const c10::FunctionSchema& schema) {
  // clang-format off
  static const std::set<std::string_view> names{
      "aten::_sparse_coo_tensor_with_dims", "aten::_sparse_coo_tensor_with_dims_and_tensors", "aten::empty",
      "aten::empty_like", "aten::zeros", "aten::zeros_like", "aten::zero_", "aten::clone", "aten::copy_",
      "aten::copy_sparse_to_sparse_", "aten::resize_", "aten::resize_as_sparse_", "aten::sparse_resize_",
      "aten::sparse_resize_and_clear_", "aten::_coalesced_"};
  // clang-format on
  const auto is_new_or_written = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType &&
           (!result.alias_info() || result.alias_info()->isWrite());
  };
  return names.contains(schema.name()) || std::ranges::none_of(schema.returns(), is_new_or_written);
}

}  // namespace

void register_sparse_on_cpu(torch::Library& aten, at::Layout layout) {
  auto& dispatcher = c10::Dispatcher::singleton();
  const c10::DispatchKey key = c10::computeDispatchKey(std::nullopt, layout, at::kCUDA);
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") && op->hasKernelForDispatchKey(key) && !only_rearranges(op->schema())) {
      aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
    }
  }
}

}  // namespace ferry::sim
