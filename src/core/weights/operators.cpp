#include "core/weights/operators.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_ops.h>
#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/_unsafe_view_ops.h>
#include <ATen/ops/alias_ops.h>
#include <ATen/ops/as_strided_ops.h>
#include <ATen/ops/view_as_complex_ops.h>
#include <ATen/ops/view_as_real_ops.h>
#include <ATen/ops/view_ops.h>
#include <torch/library.h>

#include "core/weights/streamer.h"

namespace ferry::core {
namespace {

// Torch counts writes at this key, and has no kernel there for these operators.
constexpr c10::DispatchKey kObservingKey = c10::DispatchKey::ADInplaceOrView;

at::Tensor observe_cast(c10::DispatchKeySet keys, const at::Tensor& self, std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout> layout, std::optional<at::Device> device,
                        std::optional<bool> pin_memory, bool non_blocking, std::optional<at::MemoryFormat> format) {
  at::Tensor result = at::_ops::_to_copy::redispatch(keys & c10::after_ADInplaceOrView_keyset, self, dtype, layout,
                                                     device, pin_memory, non_blocking, format);
  return WeightStreamer::note_cast(self, std::move(result));
}

void observe_norm(const c10::OperatorHandle& norm, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = norm.schema();
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  const std::optional<int> training = schema.argumentIndexWithName("training");
  if (!training || arguments[*training].toBool()) {
    for (const char* name : {"running_mean", "running_var"}) {
      const c10::IValue& statistic = arguments[schema.argumentIndexWithName(name).value_or(0)];
      if (Window* window = statistic.isTensor() ? Window::of(statistic.toTensor()) : nullptr) window->note_write();
    }
  }
  norm.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

// Torch's own kernels for views are at the key above. Below this one the backend makes the view, and no Python runs.
constexpr c10::DispatchKey kViewKey = c10::DispatchKey::BackendSelect;

template <class Operator, class Schema = typename Operator::schema>
struct ViewObserver;

template <class Operator, class... Arguments>
struct ViewObserver<Operator, at::Tensor(Arguments...)> {
  static at::Tensor call(c10::DispatchKeySet keys, Arguments... arguments) {
    constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, kViewKey);
    return Window::watched_view(Operator::redispatch(keys & kBelow, std::forward<Arguments>(arguments)...));
  }
};

template <class Operator>
void observe_view(torch::Library& library, const char* name) {
  library.impl(name, TORCH_FN(ViewObserver<Operator>::call));
}

// Torch makes its other views, such as slices and transposes, with these.
void observe_views() {
  auto library = std::make_shared<torch::Library>(torch::Library::IMPL, "aten", kViewKey, __FILE__, __LINE__);
  observe_view<at::_ops::_reshape_alias>(*library, "_reshape_alias");
  observe_view<at::_ops::_unsafe_view>(*library, "_unsafe_view");
  observe_view<at::_ops::alias>(*library, "alias");
  observe_view<at::_ops::as_strided>(*library, "as_strided");
  observe_view<at::_ops::view>(*library, "view");
  observe_view<at::_ops::view_dtype>(*library, "view.dtype");
  observe_view<at::_ops::view_as_complex>(*library, "view_as_complex");
  observe_view<at::_ops::view_as_real>(*library, "view_as_real");
  leak(std::move(library));
}

}  // namespace

void observe_operators() {
  [[maybe_unused]] static const bool is_registered = [] {
    auto library = std::make_shared<torch::Library>(torch::Library::IMPL, "aten", kObservingKey, __FILE__, __LINE__);
    library->impl("_to_copy", TORCH_FN(observe_cast));
    for (const char* name : {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats",
                             "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"}) {
      library->impl(name, torch::CppFunction::makeFromBoxedFunction<observe_norm>());
    }
    leak(std::move(library));
    observe_views();
    return true;
  }();
}

}  // namespace ferry::core
