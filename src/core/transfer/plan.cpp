#include "core/transfer/plan.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <map>

#include "core/memory/tensors.h"

namespace ferry::core {
namespace {

// From this size on, a copy of its own costs a leaf less than going through a shared buffer.
constexpr size_t kLargeBytes = size_t{1} << 20;

// Beyond this, the size in bytes could overflow. No device has the memory, and `Tensor.to` says so.
constexpr int64_t kMostElements = uint64_t{1} << 56U;
constexpr size_t kMostBufferedBytes = size_t{256} << 20;

bool narrows(at::ScalarType from, at::ScalarType to) { return c10::elementSize(to) < c10::elementSize(from); }

class Planner {
 public:
  Planner(Plan& plan, c10::Device target, const Options& options, const DeviceCaps& caps, size_t leaves)
      : plan_(plan),
        target_(target),
        options_(options),
        caps_(caps),
        leaves_(leaves),
        large_bytes_(std::min(kLargeBytes, caps.block_bytes)) {}

  void add(const Leaf& leaf, uint32_t index) {
    const at::Tensor& tensor = *leaf.tensor;
    if (leaf.already_moved || !tensor.defined()) return plan_.kept.push_back(index);
    if (options_.keep_ties && is_tied(leaf, index)) return;
    if (tensor.device() != source_) set_source(tensor.device());
    Item item{&tensor, 0, 0, index, moved_dtype(leaf), tensor.scalar_type()};
    if (source_ == target_) {
      if (item.dtype == item.wire && !options_.snapshot) return plan_.kept.push_back(index);
      return plan_.plain.push_back(item);
    }
    const bool ordered_upload = source_.is_cpu() && options_.pinned == PinnedRead::InStreamOrder;
    if (access_ == DeviceCaps::Access::Plain) return plan_.plain.push_back(item);
    if (access_ == DeviceCaps::Access::Capturing)
      return (target_.is_cpu() ? plan_.plain : plan_.non_blocking).push_back(item);
    if (!is_plain_data(tensor)) return (ordered_upload ? plan_.non_blocking : plan_.plain).push_back(item);
    if (tensor.numel() > kMostElements || (leaf.out != nullptr && !may_buffer(item)))
      return plan_.plain.push_back(item);
    if (tensor.numel() == 0) return current_source_plan().empty.push_back(item);

    if (source_.is_cpu()) {
      add_upload(item);
    } else if (target_.is_cpu()) {
      add_download(item);
    } else {
      add_peer(item);
    }
  }

 private:
  // Whether an earlier leaf covers exactly the same memory. Both are dense, so their results have one layout too.
  bool is_tied(const Leaf& leaf, uint32_t index) {
    const at::Tensor& tensor = *leaf.tensor;
    if (!is_plain_data(tensor) || !tensor.is_non_overlapping_and_dense() || tensor.numel() == 0) return false;
    const auto [first, is_new] =
        first_over_.emplace(std::tuple(tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset(), tensor.numel(),
                                       tensor.scalar_type(), moved_dtype(leaf)),
                            index);
    if (!is_new) plan_.tied.emplace_back(index, first->second);
    return !is_new;
  }

  // A leaf reaches an `out` on a device through a buffer, so that the link need not wait for the readers of `out`.
  bool may_buffer(const Item& item) {
    if (target_.is_cpu()) return true;
    const size_t bytes = bytes_as(item, item.dtype);
    if (bytes >= large_bytes_ && buffered_ + bytes > kMostBufferedBytes) return false;
    buffered_ += bytes;
    return true;
  }

  // Small leaves are cast on the host, where that takes no kernel. Large ones cross in the narrower dtype, unless they
  // are pinned and the host need not touch them at all.
  void add_upload(Item& item) {
    const at::Tensor& tensor = *item.source;
    if (options_.pinned == PinnedRead::InStreamOrder && caps_.is_pinned(tensor)) {
      return plan_.non_blocking.push_back(item);
    }
    SourcePlan& source_plan = current_source_plan();
    if (options_.pinned == PinnedRead::AfterQueuedWork && !source_plan.has_pinned) {
      source_plan.has_pinned = caps_.is_pinned(tensor);
    }
    if (bytes_as(item, item.dtype) < large_bytes_) return coalesce(source_plan, sent_as(item, item.dtype));
    const bool may_be_direct = options_.pinned != PinnedRead::Staged && options_.pinned != PinnedRead::InStreamOrder;
    if (may_be_direct && tensor.is_non_overlapping_and_dense() && caps_.is_pinned(tensor)) {
      return source_plan.pinned_direct.push_back(sent_as(item, item.wire));
    }
    source_plan.large.push_back(sent_as(item, narrower(item)));
  }

  void add_download(Item& item) {
    SourcePlan& source_plan = current_source_plan();
    if (bytes_as(item, item.wire) < large_bytes_) return coalesce(source_plan, sent_as(item, item.wire));
    source_plan.large.push_back(sent_as(item, narrower(item)));
  }

  void add_peer(Item& item) {
    if (item.dtype != item.wire || !item.source->is_non_overlapping_and_dense()) {
      return plan_.non_blocking.push_back(item);
    }
    SourcePlan& source_plan = current_source_plan();
    if (sent_as(item, item.wire).bytes < large_bytes_) return coalesce(source_plan, item);
    source_plan.large.push_back(item);
  }

  static at::ScalarType narrower(const Item& item) { return narrows(item.wire, item.dtype) ? item.dtype : item.wire; }

  static size_t bytes_as(const Item& item, at::ScalarType dtype) {
    return item.source->numel() * c10::scalarTypeToTypeMeta(dtype).itemsize();
  }

  static Item& sent_as(Item& item, at::ScalarType wire) {
    item.wire = wire;
    item.bytes = bytes_as(item, wire);
    return item;
  }

  void coalesce(SourcePlan& source_plan, const Item& item) const {
    if (source_plan.groups.empty() || align_up(source_plan.groups.back().bytes) + item.bytes > caps_.block_bytes) {
      const size_t likely = caps_.block_bytes / align_up(item.bytes);
      source_plan.groups.emplace_back().items.reserve(std::min(leaves_ - item.leaf, likely));
    }
    Group& group = source_plan.groups.back();
    const size_t offset = align_up(group.bytes);
    group.bytes = offset + item.bytes;
    // Field by field: to copy a struct whole, just after its fields were written, stalls the processor.
    group.items.emplace_back(item.source, item.bytes, offset, item.leaf, item.dtype, item.wire);
  }

  SourcePlan& current_source_plan() {
    for (SourcePlan& source_plan : plan_.sources) {
      if (source_plan.source == source_) return source_plan;
    }
    return plan_.sources.emplace_back(source_);
  }

  // Asking the caps may call the driver, so the last answer is remembered, also across leaves that are on the target.
  void set_source(c10::Device source) {
    source_ = source;
    if (source == target_ || source == asked_about_) return;
    asked_about_ = source;
    using enum DeviceCaps::Access;
    const auto access = [this](c10::Device device) { return device.is_cpu() ? Fast : caps_.access(device); };
    const bool mixed = !source.is_cpu() && !target_.is_cpu() && source.type() != target_.type();
    const DeviceCaps::Access there = mixed ? Plain : access(target_);
    access_ = there == Fast ? access(source) : there;
  }

  Plan& plan_;
  const c10::Device target_;
  const Options& options_;
  const DeviceCaps& caps_;
  const size_t leaves_;
  const size_t large_bytes_;
  c10::Device source_ = target_;  // of the current leaf
  size_t buffered_ = 0;
  std::map<std::tuple<const c10::StorageImpl*, int64_t, int64_t, at::ScalarType, at::ScalarType>, uint32_t> first_over_;
  c10::Device asked_about_ = target_;
  DeviceCaps::Access access_ = DeviceCaps::Access::Plain;
};

}  // namespace

[[gnu::flatten]] Plan make_plan(std::span<const Leaf> leaves, c10::Device target, const Options& options,
                                const DeviceCaps& caps) {
  Plan plan;
  Planner planner(plan, target, options, caps, leaves.size());
  for (uint32_t index = 0; index < leaves.size(); ++index) planner.add(leaves[index], index);
  return plan;
}

bool is_plain_data(const at::Tensor& tensor) {
  // Every functionality but these, such as sparse, conjugate, Python or batched, changes what the bytes mean.
  constexpr c10::DispatchKeySet kHarmless = c10::DispatchKeySet(c10::DispatchKey::Dense) |
                                            c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset;
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::DispatchKeySet keys = impl.key_set();
  if ((keys - kHarmless).raw_repr() > c10::full_backend_mask || !keys.has(c10::DispatchKey::Dense)) return false;
  if (impl.autograd_meta() != nullptr) {
    if ((c10::GradMode::is_enabled() && tensor.requires_grad()) || tensor._fw_grad(0).defined()) return false;
  }
  if (!impl.has_storage() || impl.has_symbolic_sizes_strides()) return false;
  // A storage that was resized to nothing under its tensor, as sharded training does, must not be read.
  const size_t needed = impl.is_non_overlapping_and_dense() ? impl.numel() : 1;
  return impl.numel() == 0 || (impl.storage_offset() + needed) * impl.itemsize() <= impl.storage().nbytes();
}

}  // namespace ferry::core
