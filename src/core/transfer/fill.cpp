#include "core/transfer/fill.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>

#include "core/device/queued_copies.h"
#include "core/transfer/coalesce.h"

namespace ferry::core {

void check_outs(std::span<const Leaf> leaves, c10::Device target, size_t& current_leaf) {
  ska::flat_hash_map<const c10::TensorImpl*, const c10::TensorImpl*> source_of;
  for (current_leaf = 0; current_leaf < leaves.size(); ++current_leaf) {
    const Leaf& leaf = leaves[current_leaf];
    const at::Tensor& source = *leaf.tensor;
    const at::Tensor& out = *leaf.out;
    TORCH_CHECK_VALUE(out.device() == target, "out is on ", out.device(), ", and not on ", target);
    TORCH_CHECK_VALUE(!source.is_nested() && !out.is_nested(), "out cannot take nested tensors");
    TORCH_CHECK_VALUE(out.layout() == source.layout(), "out has layout ", out.layout(), ", and not ", source.layout());
    TORCH_CHECK_VALUE(out.sizes() == source.sizes(), "out has shape ", out.sizes(), ", and not ", source.sizes());
    TORCH_CHECK_VALUE(out.scalar_type() == moved_dtype(leaf), "out has dtype ", out.scalar_type(), ", and not ",
                      moved_dtype(leaf));
    TORCH_CHECK_VALUE(!out.requires_grad() || !c10::GradMode::is_enabled(),
                      "out requires grad, so fill it under torch.no_grad()");
    TORCH_CHECK_VALUE(!out.is_inference() || c10::InferenceMode::is_enabled(),
                      "out was made in inference mode, so fill it in inference mode");
    TORCH_CHECK_VALUE(out.layout() != at::kStrided || at::has_internal_overlap(out) != at::MemOverlap::Yes,
                      "out is an expanded tensor, whose elements share memory");
    const auto known = source_of.emplace(out.unsafeGetTensorImpl(), source.unsafeGetTensorImpl()).first;
    TORCH_CHECK_VALUE(known->second == source.unsafeGetTensorImpl(), "out has the same tensor for two different ones");
  }
  current_leaf = kNoLeaf;
}

bool has_layout_for(const at::Tensor& out, const at::Tensor& source) {
  if (!is_plain_data(out) || !out.is_non_overlapping_and_dense()) return false;
  if (source.is_non_overlapping_and_dense())
    return out.strides() == source.strides() || (out.is_contiguous() && source.is_contiguous());
  return out.strides() == at::infer_dense_strides(source.sizes(), source.strides());
}

void wait_for_readers_of_pinned_outs(std::span<const Leaf> leaves) {
  if (!leaves[0].out->is_cpu()) return;
  const std::vector<Lane*> lanes = Lane::all();
  if (!std::ranges::all_of(lanes, &Lane::is_usable)) return;
  std::vector<c10::Device> readers;
  for (const Leaf& leaf : leaves) {
    // A download is ordered after the readers on its own device.
    if (is_plain_data(*leaf.out)) add_copying_devices(leaf.out->storage(), leaf.tensor->device(), lanes, readers);
  }
  for (const c10::Device device : readers) {
    if (Lane* lane = Lane::find(device)) wait_for_queued_work(*lane);
  }
}

void fill_outs(std::span<const Leaf> leaves, c10::Device target, const Results& results) {
  Lane* lane = has_dispatch_modes() ? nullptr : Lane::find(target);
  std::vector<DeviceCopy> verbatim;
  for (size_t index = 0; index < leaves.size(); ++index) {
    const at::Tensor& values = results.tensors[index];
    const at::Tensor& out = *leaves[index].out;
    results.current_leaf = index;
    if (!values.defined()) continue;
    if (values.is_same(out)) {
      out.unsafeGetTensorImpl()->bump_version();
    } else if (lane != nullptr && is_plain_data(values) && values.is_non_overlapping_and_dense() &&
               values.dtype() == out.dtype() && has_layout_for(out, values)) {
      out.unsafeGetTensorImpl()->bump_version();
      if (out.numel() > 0) verbatim.push_back({place_of(out, *lane), place_of(values, *lane), out.nbytes()});
    } else {
      out.copy_(values);
    }
  }
  if (verbatim.empty()) return;
  const LaneGuard guard(*lane);
  copy_on_device(*lane, verbatim);
}

}  // namespace ferry::core
