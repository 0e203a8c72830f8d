// copy_ in every direction. Only dense bytes cross a link: casts and changes of layout are kernels around that.
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <array>
#include <cstring>

#include "sim/backend/alias.h"
#include "sim/backend/backend.h"
#include "sim/model/capture.h"
#include "sim/model/streams.h"

namespace ferry::sim {
namespace {

// Whether both are dense, with the same shape and the same order of elements.
bool same_strides(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() &&
         ((a.is_contiguous() && b.is_contiguous()) || (a.strides() == b.strides() && a.is_non_overlapping_and_dense()));
}

// Whether copying the bytes copies the values.
bool same_dense_layout(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg() && same_strides(a, b);
}

at::Tensor empty_with_layout(const at::Tensor& like, c10::Device device) {
  at::Tensor made = at::empty_strided(like.sizes(), like.strides(), like.options().device(device));
  made._set_conj(like.is_conj());
  made._set_neg(like.is_neg());
  return made;
}

void copy_values(Stream& stream, const at::Tensor& to, const at::Tensor& from) {
  if (!same_dense_layout(to, from)) {
    do_work(stream, [to = alias_on_cpu(to), from = alias_on_cpu(from)] {
      const InsideKernel inside;
      to.copy_(from);
    });
  } else if (to.numel() > 0) {
    do_work(stream, [to = use_of(to, true).data, from = use_of(from, false).data, size = to.nbytes()] {
      std::memmove(to, from, size);
    });
  }
}

// Queues a copy across a link between two tensors of one dense layout. One between devices is ordered on both.
void transfer(const at::Tensor& to, const at::Tensor& from, bool blocking) {
  const Kind kind = from.is_cpu() ? Kind::kUpload : to.is_cpu() ? Kind::kDownload : Kind::kPeer;
  const Transfer copy{kind, use_of(from, false), use_of(to, true), to.nbytes(), blocking};
  Stream& stream = current_stream((from.is_cpu() ? to : from).device().index());
  Stream& receiver = kind == Kind::kPeer ? current_stream(to.device().index()) : stream;
  if (const auto hook = before_transfer().load()) hook();
  if (!blocking && kind != Kind::kPeer) {
    note_copy_on_stream((from.is_cpu() ? from : to).storage(),
                        c10::Stream(c10::Stream::UNSAFE, {kSim, stream.device}, stream.id));
  }
  Locked machine;
  machine->create_context(receiver.device);
  stream.tail.join(receiver.tail);
  const bool waits = queue_transfer(*machine, stream, copy);
  receiver.tail.join(stream.tail);
  if (waits) synchronize_stream(machine, stream);
}

// As on CUDA, a host tensor that needs a cast or another layout is made contiguous on the host. That reads a source at
// the call, and makes a download wait.
void copy_tensor(const at::Tensor& to, const at::Tensor& from, bool blocking) {
  if (to.device() == from.device()) {
    copy_within_device(to, from);
  } else if (same_dense_layout(to, from)) {
    transfer(to, from, blocking);
  } else if (to.is_cpu() && !to.is_contiguous()) {
    const at::Tensor dense = at::empty(to.sizes(), to.options());
    copy_tensor(dense, from, true);
    to.copy_(dense);
  } else if (to.is_cpu()) {
    const at::Tensor ready = empty_with_layout(to, from.device());
    copy_tensor(ready, from, false);
    transfer(to, ready, blocking);
  } else {
    const at::Tensor dense = from.is_cpu()                         ? from.expand(to.sizes()).contiguous()
                             : from.is_non_overlapping_and_dense() ? from
                                                                   : from.contiguous();
    if (same_dense_layout(to, dense)) return transfer(to, dense, blocking);
    const at::Tensor arrived = empty_with_layout(dense, to.device());
    transfer(arrived, dense, blocking);
    copy_tensor(to, arrived, false);
  }
}

at::Tensor sim_copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  for (const at::Tensor* side : {&from, &to}) {
    TORCH_CHECK_NOT_IMPLEMENTED((side->is_cpu() || side->is_privateuseone()) && !side->is_quantized(),
                                "sim cannot copy from ", from.toString(), " to ", to.toString());
  }
  const InsideKernel inside;
  if (from.sizes() != to.sizes()) (void)from.expand(to.sizes());  // Throws if the shapes do not broadcast.
  at::assert_no_internal_overlap(to);
  if (to.numel() > 0) copy_tensor(to, from, !non_blocking);
  return to;
}

}  // namespace

void copy_within_device(const at::Tensor& to, const at::Tensor& from) {
  at::assert_no_partial_overlap(to, from);
  Stream& stream = current_stream(to.device().index());
  launch(stream, "aten::copy_", std::array{use_of(from, false), use_of(to, true)});
  copy_values(stream, to, from);
}

// As on CUDA, one kernel if the lists are of one device and one dtype each, and else a copy for each pair.
void foreach_copy(at::TensorList to, at::TensorList from, bool non_blocking) {
  TORCH_CHECK(!to.empty(), "Tensor list must have at least one tensor.");
  TORCH_CHECK(to.size() == from.size(), "Tensor lists must have the same number of tensors, got ", to.size(), " and ",
              from.size());
  const c10::Device device = to[0].device();
  bool fused = is_simulated(to[0]);
  for (size_t i = 0; fused && i < to.size(); ++i) {
    fused = to[i].device() == device && from[i].device() == device && to[i].dtype() == to[0].dtype() &&
            from[i].dtype() == from[0].dtype() && same_strides(to[i], from[i]);
  }
  if (!fused) {
    for (size_t i = 0; i < to.size(); ++i) to[i].copy_(from[i], non_blocking);
    return;
  }
  std::vector<Use> uses;
  uses.reserve(2 * to.size());
  for (size_t i = 0; i < to.size(); ++i) uses.insert(uses.end(), {use_of(from[i], false), use_of(to[i], true)});
  Stream& stream = current_stream(device.index());
  launch(stream, "aten::_foreach_copy_", uses);
  for (size_t i = 0; i < to.size(); ++i) copy_values(stream, to[i], from[i]);
}

at::Scalar read_item(const at::Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "An empty tensor has no item");
  return self.as_strided({}, {}).cpu().item();
}

void register_copies(torch::Library& aten) {
  aten.impl("_copy_from", TORCH_FN(sim_copy_from));
  aten.impl("_foreach_copy_", TORCH_FN(foreach_copy));
  aten.impl("_local_scalar_dense", TORCH_FN(read_item));
  // Torch's fallback for conjugate and negative views resolves them with a copy, which would recurse.
  for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    new_library("aten", key).impl("_copy_from", torch::CppFunction::makeFallthrough());
  }
}

}  // namespace ferry::sim
