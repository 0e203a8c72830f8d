#include "core/transfer/flight.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>

#include "core/device/record_stream.h"
#include "core/runtime/counters.h"
#include "core/runtime/profiler_scope.h"
#include "core/transfer/fill.h"
#include "core/transfer/peer.h"

namespace ferry::core {
namespace {

DeviceCaps::Access access_to(c10::Device device) {
  const Lane* lane = has_dispatch_modes() ? nullptr : Lane::find(device);
  if (lane == nullptr) return DeviceCaps::Access::Plain;
  return lane->is_capturing() ? DeviceCaps::Access::Capturing : DeviceCaps::Access::Fast;
}

Plan plan_for(std::span<const Leaf> leaves, c10::Device target, const Options& options) {
  const ProfilerScope scope("ferry::plan");
  const auto access = [](c10::Device device) { return access_to(device); };
  const auto is_pinned = [target](const at::Tensor& tensor) {
    return Lane::find(target)->is_pinned(tensor.storage().data());
  };
  return make_plan(leaves, target, options, {access, is_pinned, staging_block_bytes()});
}

void record_parts(Lane& lane, const at::Tensor& tensor, c10::Stream stream) {
  if (!tensor.defined() || tensor.device() != lane.device || tensor.key_set().has_any(c10::python_ks)) return;
  const auto record = [&](const auto&... parts) { (record_parts(lane, parts, stream), ...); };
  switch (tensor.layout()) {
    case at::kSparse:
      return record(tensor._indices(), tensor._values());
    case at::kSparseCsr:
    case at::kSparseBsr:
      return record(tensor.crow_indices(), tensor.col_indices(), tensor.values());
    case at::kSparseCsc:
    case at::kSparseBsc:
      return record(tensor.ccol_indices(), tensor.row_indices(), tensor.values());
    default:
      if (tensor.has_storage()) record_stream(lane, tensor.storage(), stream);
  }
}

}  // namespace

bool plain_copy_may_not_block(c10::Device source, c10::Device target, const Options& options) {
  if (!source.is_cpu() || target.is_cpu()) return false;
  const DeviceCaps::Access access = access_to(target);
  return access == DeviceCaps::Access::Capturing ||
         (access == DeviceCaps::Access::Fast && options.pinned == PinnedRead::InStreamOrder);
}

void count_plain_copy(c10::Device source, const at::Tensor& result, bool non_blocking) {
  const c10::Device target = result.device();
  if (source == target || target.is_meta()) return;
  const bool measurable =
      result.layout() == at::kStrided && !result.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
  count_copy(measurable ? result.numel() * result.itemsize() : 0);
  if (!non_blocking && (source.is_cpu() || target.is_cpu())) count_host_wait();
}

Flight::Flight(std::span<const Leaf> leaves, c10::Device target, const Options& options, size_t& current_leaf)
    : target_(target),
      options_(options),
      filled_(!leaves.empty() && leaves[0].out != nullptr ? leaves : std::span<const Leaf>()),
      inference_mode_(c10::InferenceMode::is_enabled()),
      plan_(plan_for(leaves, target, options)),
      results_(leaves.size()) {
  const Results results{results_, current_leaf};
  if (!filled_.empty()) claim_outs(results);
  for (const SourcePlan& source_plan : plan_.sources) start_source(source_plan, results);
  for (const Item& item : plan_.non_blocking) copy_plainly(item, /*non_blocking=*/true, results);
  for (const Item& item : plan_.plain) copy_plainly(item, /*non_blocking=*/false, results);
  if (options.pin_results) pin_host_results(leaves, results);
  for (const auto& [leaf, first] : plan_.tied) {
    const at::Tensor& shared = results_[first];
    results_[leaf] = shaped_like(*leaves[leaf].tensor, shared.scalar_type(), shared.storage(), kHostKeys,
                                 shared.storage_offset() * shared.itemsize());
  }
  current_leaf = kNoLeaf;
  if (options.deferred && !leaves.empty()) keep_results_on_home_stream(leaves);
}

// A download writes straight into an `out` that has the right layout. Other leaves get results, which `land` copies.
void Flight::claim_outs(const Results& results) {
  check_outs(filled_, target_, results.current_leaf);
  wait_for_readers_of_pinned_outs(filled_);
  ska::flat_hash_set<const c10::StorageImpl*> written;
  const auto storage_of = [](const at::Tensor& tensor) {
    return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
  };
  for (const Leaf& leaf : filled_) written.insert(storage_of(*leaf.out));
  for (size_t index = 0; index < filled_.size(); ++index) {
    const at::Tensor& source = *filled_[index].tensor;
    const at::Tensor& out = *filled_[index].out;
    if (source.device() == target_ && !source.is_same(out)) {
      // A source that is also some leaf's `out` must be read before anything is written.
      results_[index] = written.count(storage_of(source)) > 0 ? source.clone() : source;
    } else if (target_.is_cpu() && !source.is_cpu() && is_plain_data(source) && has_layout_for(out, source)) {
      results_[index] = out;
    }
  }
  std::erase_if(plan_.plain, [this](const Item& item) { return item.source->device() == target_; });
}

// Pins the results that no download has put in pinned memory: those of the plain path, and tensors on the host already.
void Flight::pin_host_results(std::span<const Leaf> leaves, const Results& results) const {
  const auto pin = [&](uint32_t leaf) {
    at::Tensor& result = results.tensors[results.current_leaf = leaf];
    const at::Tensor& values = result.defined() ? result : *leaves[leaf].tensor;
    if (leaves[leaf].already_moved || !values.defined()) return;
    // Pinning creates a context on the current device, which need not be one that the transfer uses.
    const c10::OptionalDeviceGuard guard(leaves[leaf].tensor->is_cpu() && !plan_.sources.empty()
                                             ? plan_.sources[0].source
                                             : leaves[leaf].tensor->device());
    if (!values.is_pinned()) result = values.pin_memory();
  };
  for (const uint32_t leaf : plan_.kept) pin(leaf);
  for (const Item& item : plan_.plain) pin(item.leaf);
}

void Flight::start_source(const SourcePlan& source_plan, const Results& results) {
  if (target_.is_cpu()) {
    Lane& source = *Lane::find(source_plan.source);
    if (options_.deferred && !is_exiting()) {
      if (auto started = AsyncDownload::start(source, source_plan, options_, results)) {
        return downloads_.push_back(std::move(started));
      }
    }
    return download(source, source_plan, options_, results);
  }
  lane_ = Lane::find(target_);
  if (source_plan.source.is_cpu()) {
    upload_.emplace(*lane_, source_plan, options_, results);
  } else {
    copy_between(*Lane::find(source_plan.source), *lane_, source_plan, options_.packed, results);
  }
}

void Flight::copy_plainly(const Item& item, bool non_blocking, const Results& results) const {
  at::Tensor& result = results.of(item);
  if (!filled_.empty()) {
    result.reset();
    return count_plain_copy(item.source->device(), filled_[item.leaf].out->copy_(*item.source, non_blocking),
                            non_blocking);
  }
  result = item.source->to(target_, item.dtype, non_blocking, /*copy=*/options_.snapshot);
  count_plain_copy(item.source->device(), result, non_blocking);
  if (result.is_same(*item.source)) result.reset();
}

void Flight::keep_results_on_home_stream(std::span<const Leaf> leaves) {
  lane_ = Lane::find(target_);
  if (lane_ != nullptr && lane_->is_capturing()) lane_ = nullptr;
  if (lane_ == nullptr) return;
  const auto add = [this](const auto& items) {
    for (const Item& item : items) on_home_stream_.push_back(results_[item.leaf]);
  };
  for (const uint32_t leaf : plan_.kept) on_home_stream_.push_back(*leaves[leaf].tensor);
  add(plan_.plain);
  add(plan_.non_blocking);
  for (const SourcePlan& source_plan : plan_.sources) {
    if (source_plan.source.is_cpu()) continue;
    for (const Group& group : source_plan.groups) add(group.items);
    add(source_plan.large);
  }
  if (on_home_stream_.empty()) return;
  record_home_stream();
}

void Flight::record_home_stream() {
  home_ = lane_->current_stream();
  ready_.record(*lane_, *home_);
}

bool Flight::is_done() {
  if (!downloads_end_by({})) return false;
  return (!upload_ || upload_->has_arrived()) && (landed_ || ready_.query());
}

bool Flight::wait_until(Clock::time_point deadline) {
  if (downloads_end_by({})) return true;
  const ProfilerScope scope("ferry::wait_for_download");
  count_host_wait();
  return wait_interruptibly([this](Clock::time_point soon) { return downloads_end_by(soon); }, deadline);
}

bool Flight::downloads_end_by(Clock::time_point deadline) {
  fork_guard_.require_own_process("This transfer");
  return std::ranges::all_of(downloads_, [deadline](const auto& download) { return download->ends_by(deadline); });
}

std::vector<at::Tensor> Flight::land(size_t& current_leaf) {
  wait_until(kNoDeadline);
  const ProfilerScope scope("ferry::land");
  for (const auto& download : downloads_) download->check(current_leaf);
  order_on_current_stream(on_home_stream_);
  if (upload_) land_upload({results_, current_leaf});
  if (!filled_.empty()) {
    fill_outs(filled_, target_, {results_, current_leaf});
    results_.assign(results_.size(), {});
  }
  current_leaf = kNoLeaf;
  if (upload_ && options_.complete) wait_for_queued_work(*lane_);
  if (options_.deferred && lane_ != nullptr) record_home_stream();
  on_home_stream_.clear();
  landed_ = true;
  return std::move(results_);
}

void Flight::land_upload(const Results& results) {
  if (!options_.deferred) return upload_->land(results);
  // The kernels that finish the results belong to the call that started the flight, whatever modes the taker has.
  const NoDispatchModesGuard no_modes;
  const c10::InferenceMode inference_mode(inference_mode_);
  try {
    upload_->land(results);
  } catch (...) {
    // Some results have been finished on this stream, and the next attempt may come on another.
    on_home_stream_.insert(on_home_stream_.end(), results_.begin(), results_.end());
    record_home_stream();
    throw;
  }
}

void Flight::order_on_current_stream(std::span<const at::Tensor> results) {
  if (!home_) return;
  fork_guard_.require_own_process("This transfer");
  const c10::Stream stream = lane_->current_stream();
  if (stream == *home_) return;
  ready_.block(stream);
  const LaneGuard guard(*lane_);
  for (const at::Tensor& result : results) record_parts(*lane_, result, stream);
}

}  // namespace ferry::core
