#include "core/handoff/copy_ahead.h"

#include <map>

#include "core/device/queued_copies.h"
#include "core/handoff/inbox.h"
#include "core/handoff/owning_storage.h"
#include "core/runtime/worker.h"

namespace ferry::core {
namespace {

[[gnu::flatten]] bool is_plain_upload(const Leaf& leaf) {
  return !leaf.already_moved && leaf.tensor->is_cpu() && is_plain_data(*leaf.tensor);
}

}  // namespace

CopyAhead::CopyAhead(Settings settings) : settings_(settings), lane_(Lane::find(settings.target)) {}

CopyAhead::~CopyAhead() {
  if (fork_guard_.in_own_process()) {
    stop_copying_ahead(this);
  } else {
    leak(std::make_shared<std::deque<Offer>>(std::move(offers_)));  // Note [Fork]
  }
}

void CopyAhead::clear() {
  if (!fork_guard_.in_own_process()) return;
  stop_copying_ahead(this);
  offers_.clear();
  if (lane_ != nullptr) lane_->uploader->finish_work();
}

bool CopyAhead::can_copy() const { return lane_ != nullptr && !has_dispatch_modes() && !lane_->is_capturing(); }

void CopyAhead::offer(std::span<const Leaf> leaves) {
  fork_guard_.require_own_process("This prefetch");
  Offer& offer = offers_.emplace_back();
  if (!can_copy()) return;
  EarlyCopy::Sources sources;
  sources.are_snapshots = true;
  QueuedDownloads downloads(*lane_, leaves.size());
  offer.part_of.reserve(leaves.size());
  for (const Leaf& leaf : leaves) {
    if (!is_plain_upload(leaf) || downloads.may_write(*leaf.tensor)) continue;
    try {
      sources.parts.push_back(sources.add(snapshot_of(*leaf.tensor), leaf.dtype));
    } catch (const std::exception&) {
      continue;  // without memory for a snapshot, it crosses when it is taken
    }
    offer.part_of.emplace(leaf.tensor->unsafeGetTensorImpl(), sources.parts.size() - 1);
  }
  if (!sources.parts.empty()) offer.copy = EarlyCopy::start(*lane_, std::move(sources));
}

std::vector<at::Tensor> CopyAhead::take(std::span<const Leaf> leaves, bool exposed) {
  fork_guard_.require_own_process("This prefetch");
  Offer offer;
  if (!offers_.empty()) {
    offer = std::move(offers_.front());
    offers_.pop_front();
  }
  if (!can_copy()) return {};
  std::vector<at::Tensor> results(leaves.size());
  offer.copy ? claim_offer(offer, leaves, results) : claim_arrivals(leaves, exposed, results);
  return results;
}

void CopyAhead::claim_offer(const Offer& offer, std::span<const Leaf> leaves, std::span<at::Tensor> results) const {
  std::vector<EarlyCopy::Match> matches;
  for (size_t leaf = 0; leaf < leaves.size(); ++leaf) {
    const auto found = offer.part_of.find(leaves[leaf].tensor->unsafeGetTensorImpl());
    if (found != offer.part_of.end() && is_plain_upload(leaves[leaf])) matches.push_back({leaf, found->second});
  }
  if (!matches.empty()) offer.copy->claim(leaves, matches, /*may_have_changed=*/true, settings_.packed, results);
}

void CopyAhead::claim_arrivals(std::span<const Leaf> leaves, bool exposed, std::span<at::Tensor> results) const {
  struct Taken {
    std::shared_ptr<Arrival> arrival;
    std::vector<std::optional<at::ScalarType>> casts;
    std::vector<EarlyCopy::Match> matches;
  };
  std::map<uint64_t, Taken> batches;
  const auto batch_of_copy = [&batches](const at::Tensor& tensor) -> uint64_t {
    if (!streams_that_copied(tensor.storage().data_ptr())) return 0;  // torch has not pinned it
    for (const auto& [batch, taken] : batches) {
      if (taken.arrival->index_of_pinned(tensor)) return batch;
    }
    return batch_of_pinned(tensor);
  };
  for (size_t leaf = 0; leaf < leaves.size(); ++leaf) {
    if (!is_plain_upload(leaves[leaf])) continue;
    const at::Tensor& tensor = *leaves[leaf].tensor;
    const BatchStorage* storage = BatchStorage::of(tensor);
    const uint64_t batch = storage != nullptr ? storage->batch : batch_of_copy(tensor);
    if (batch == 0) continue;
    auto entry = batches.find(batch);
    if (entry == batches.end()) {
      std::shared_ptr<Arrival> found = take_arrival(batch);
      if (!found) continue;
      entry = batches.emplace(batch, Taken{std::move(found), {}, {}}).first;
    }
    auto& [arrival, casts, matches] = entry->second;
    casts.resize(arrival->tensor_count());
    const std::optional<size_t> index =
        storage != nullptr ? arrival->index_of(tensor, storage->range) : arrival->index_of_pinned(tensor);
    if (!index) continue;
    // In the loop's own terms where possible, so that the forecast also suits a batch with other tensors.
    const bool is_usual = moved_dtype({&tensor, settings_.dtype}) == moved_dtype(leaves[leaf]);
    casts[*index] = is_usual ? settings_.dtype : leaves[leaf].dtype;
    matches.push_back({leaf, *index});
  }
  for (auto& [batch, taken] : batches) {
    const bool may_have_changed = exposed || taken.arrival->is_exposed;
    // The next copies start before the caller waits for this one.
    copy_ahead_after(*taken.arrival, {this, lane_, settings_.depth, may_have_changed,
                                      std::make_shared<decltype(taken.casts)>(std::move(taken.casts))});
    if (taken.arrival->copy)
      taken.arrival->copy->claim(leaves, taken.matches, may_have_changed, settings_.packed, results);
  }
}

}  // namespace ferry::core
