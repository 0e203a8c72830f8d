#include "sim/cuda/operators.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/copy_native.h>
#include <c10/util/ScopeExit.h>

#include <set>
#include <string_view>
#include <unordered_set>

#include "sim/backend/alias.h"
#include "sim/backend/backend.h"
#include "sim/checker/host/redirect.h"
#include "sim/cuda/cuda_only.h"
#include "sim/cuda/sparse_on_cpu.h"
#include "sim/model/streams.h"

namespace ferry::sim {
namespace {

constexpr auto kCudaKey = c10::DispatchKey::CUDA;

// Torch's kernels for these allocate, make views or answer questions, and launch nothing.
bool launches_nothing(std::string_view name) {
  // clang-format off
  static const std::set<std::string_view> names{
      "aten::empty", "aten::empty_strided", "aten::_efficientzerotensor", "aten::resize_", "aten::set_",
      "aten::is_set_to", "aten::record_stream", "aten::as_strided", "aten::view", "aten::_reshape_alias",
      "aten::unfold", "aten::view_as_real", "aten::view_as_complex", "aten::_fused_sdp_choice",
      "aten::_use_cudnn_ctc_loss", "aten::_use_miopen_ctc_loss"};
  // clang-format on
  return names.contains(name);
}

// The kernels that stand in for CUDA's. Destroying the libraries gives torch its own back.
struct Replacements {
  std::mutex mutex;
  std::map<std::pair<std::string, c10::DispatchKey>, torch::Library> libraries;
  std::unordered_set<c10::OperatorName> replaced;
  std::atomic<uint64_t> objects_seen{0};

  torch::Library& library(const std::string& name_space, c10::DispatchKey key = kCudaKey) {
    return libraries.try_emplace({name_space, key}, torch::Library::IMPL, name_space, key, __FILE__, __LINE__)
        .first->second;
  }
};

Replacements& replacements() {
  static auto* const all = new Replacements;
  return *all;
}

void replace_new_operators();

void run_cuda_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  replace_new_operators();
  run_on_cpu(op, stack);
}

// Calls the operator for each tensor of its lists, which may be on several devices.
void run_per_tensor(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// Replaces the kernels of the libraries loaded since the last call, such as torchvision's. Another library's operator
// is left alone if it has no CPU kernel: it may be written with torch's operators, and else its launch is refused.
void replace_new_operators() {
  Replacements& all = replacements();
  const uint64_t objects = objects_ever_loaded();
  if (all.objects_seen == objects) return;
  const std::lock_guard lock(all.mutex);
  const ReplacingKernels quiet;
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !op->hasKernelForDispatchKey(kCudaKey) || launches_nothing(name.name)) continue;
    const std::string name_space(name.getNamespace().value());
    if (name_space == "aten" && all.objects_seen != 0) continue;  // The first call has seen them all.
    const bool has_cpu_kernel = op->hasKernelForDispatchKey(c10::DispatchKey::CPU);
    if (name_space == "c10d" || (name_space != "aten" && !has_cpu_kernel) || !all.replaced.insert(name).second)
      continue;
    all.library(name_space)
        .impl(c10::toString(name).c_str(), name.name.starts_with("aten::_foreach_") && !has_cpu_kernel
                                               ? torch::CppFunction::makeFromBoxedFunction<run_per_tensor>()
                                               : torch::CppFunction::makeFromBoxedFunction<run_cuda_operator>());
  }
  all.objects_seen = objects;
}

at::Tensor& cuda_copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  replace_new_operators();
  const auto has_memory = [](const at::Tensor& tensor) {
    return tensor.has_storage() && !tensor._is_zerotensor() && !tensor.is_quantized() && !tensor.is_meta();
  };
  if (!has_memory(to) || !has_memory(from) || to.is_same(from)) return at::native::copy_(to, from, non_blocking);
  if (to.device() == from.device()) {
    if (from.sizes() != to.sizes()) (void)from.expand(to.sizes());  // Throws if the shapes do not broadcast.
    at::assert_no_internal_overlap(to);
    if (to.numel() > 0) copy_within_device(to, from);
    return to;
  }
  const CopyInProgress copy{use_of(from, false), use_of(to, true), !non_blocking};
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(this_thread().copy, &copy)] { this_thread().copy = outer; });
  return at::native::copy_(to, from, non_blocking);
}

int64_t choose_plain_attention(const at::Tensor& /*query*/, const at::Tensor& /*key*/, const at::Tensor& /*value*/,
                               const std::optional<at::Tensor>& /*mask*/, double /*dropout*/, bool /*causal*/,
                               std::optional<double> /*scale*/, bool /*grouped*/) {
  return static_cast<int64_t>(at::SDPBackend::math);
}

void replace_all_operators() {
  replace_new_operators();
  const ReplacingKernels quiet;
  torch::Library& aten = replacements().library("aten");
  // These have no CUDA kernel of their own, but choose among kernels that exist only for CUDA.
  for (const char* name : {"convolution", "_convolution", "convolution_backward"}) {
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<run_cuda_operator>());
  }
  aten.impl("copy_", TORCH_FN(cuda_copy));
  aten.impl("_foreach_copy_", TORCH_FN(foreach_copy));
  aten.impl("_local_scalar_dense", TORCH_FN(read_item));
  torch::Library& autograd = replacements().library("aten", c10::DispatchKey::AutogradCUDA);
  register_composites(aten, autograd);
  register_cuda_only(aten, autograd);
  register_sparse_on_cpu(replacements().library("aten", c10::DispatchKey::SparseCUDA), at::kSparse);
  register_sparse_on_cpu(replacements().library("aten", c10::DispatchKey::SparseCsrCUDA), at::kSparseCsr);
}

}  // namespace

void replace_cuda_kernels() {
  TORCH_CHECK(front_end().type == at::kCUDA, "The stand-in CUDA runtime has not been started");
  replace_all_operators();
  register_collectives(kCudaKey);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_plain_attention);
}

void set_host_only(bool on) {
  TORCH_CHECK(front_end().type == at::kCUDA, "Only cuda, under --cuda, has a host-only mode");
  {
    Locked machine;
    synchronize_device(machine, kHost);
    if (host_only().exchange(on) == on) return;
  }
  Replacements& all = replacements();
  all.libraries.clear();
  all.replaced.clear();
  if (on) return;
  all.objects_seen = 0;
  replace_all_operators();
}

}  // namespace ferry::sim
