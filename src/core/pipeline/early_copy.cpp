#include "core/pipeline/early_copy.h"

#include "core/device/queued_copies.h"
#include "core/memory/host_copy.h"
#include "core/runtime/worker.h"
#include "core/transfer/coalesce.h"

namespace ferry::core {
namespace {

// So many bytes are staged at once, while they are in the cache. Their step may be over before a busy machine has given
// the uploader a core.
constexpr size_t kMostBytesOnCallersThread = size_t{4} << 20U;

}  // namespace

at::Tensor snapshot_of(const at::Tensor& tensor) {
  at::Tensor copy =
      shaped_like(tensor, tensor.scalar_type(), allocate_host(tensor.nbytes(), /*aligned=*/false), kHostKeys);
  if (tensor.numel() > 0)
    pack_on_host(copy.mutable_data_ptr(), tensor.scalar_type(), tensor, 0, tensor.numel(), Warmth::Cached);
  return copy;
}

EarlyCopy::Part EarlyCopy::Sources::add(at::Tensor tensor, at::ScalarType cast) {
  const Part part{tensors.size(), 0, tensor.nbytes(), tensor.scalar_type(), moved_dtype({&tensor, cast})};
  tensors.push_back(std::move(tensor));
  casts.push_back(cast);
  return part;
}

std::shared_ptr<EarlyCopy> EarlyCopy::start(Lane& lane, std::function<Sources()> collect) {
  auto copy = std::make_shared<EarlyCopy>(lane);
  if (is_exiting()) return copy;
  copy->job_ = lane.uploader->submit([wanted = std::weak_ptr(copy), collect = std::move(collect)] {
    const std::shared_ptr<EarlyCopy> self = wanted.lock();
    if (!self) return;
    try {
      self->upload(collect());
    } catch (...) {
      self->sources_ = {};
    }
  });
  return copy;
}

std::shared_ptr<EarlyCopy> EarlyCopy::start(Lane& lane, Sources sources) {
  size_t bytes = 0;
  for (const at::Tensor& tensor : sources.tensors) bytes += tensor.nbytes();
  if (bytes > kMostBytesOnCallersThread) {
    return start(lane, [kept = std::make_shared<Sources>(std::move(sources))] { return std::move(*kept); });
  }
  auto copy = std::make_shared<EarlyCopy>(lane);
  try {
    copy->upload(std::move(sources));
  } catch (const c10::Error&) {  // Ctrl-C is no such error
    copy->sources_ = {};
  }
  return copy;
}

void EarlyCopy::upload(Sources sources) {
  const std::shared_ptr<void> owner = std::move(sources.owner);
  sources_ = std::move(sources);
  std::vector<Leaf> leaves;
  leaves.reserve(sources_.tensors.size());
  for (const at::Tensor& tensor : sources_.tensors) leaves.push_back({&tensor, sources_.casts[leaves.size()]});
  size_t current_leaf = kNoLeaf;
  flight_.emplace(leaves, lane_.device, Options::early(), current_leaf);
  if (!sources_.are_snapshots) sources_.tensors.clear();
}

bool EarlyCopy::holds_values_of(const Part& part, const at::Tensor& tensor) const {
  const auto* sent = static_cast<const std::byte*>(sources_.tensors[part.source].const_data_ptr()) + part.offset;
  if (tensor.is_non_overlapping_and_dense()) return equal_on_host(sent, tensor.const_data_ptr(), part.bytes);
  return equal_on_host(sent, snapshot_of(tensor).const_data_ptr(), part.bytes);
}

void EarlyCopy::claim(std::span<const Leaf> leaves, std::span<const Match> matches, bool may_have_changed, bool packed,
                      std::span<at::Tensor> results) {
  lane_.uploader->wait_for(job_);
  if (!flight_ || (may_have_changed && !sources_.are_snapshots)) return;
  try {
    make_results(leaves, matches, may_have_changed, packed, results);
  } catch (const std::exception& error) {
    if (!is_out_of_memory(error)) throw;
    for (const Match& match : matches) results[match.leaf].reset();  // the caller's own upload may need less
  }
}

void EarlyCopy::make_results(std::span<const Leaf> leaves, std::span<const Match> matches, bool may_have_changed,
                             bool packed, std::span<at::Tensor> results) {
  size_t current_leaf = kNoLeaf;
  const std::vector<at::Tensor> landed = flight_->land(current_leaf);

  const LaneGuard guard(lane_);
  QueuedDownloads downloads(lane_, matches.size());
  std::vector<DeviceCopy> scattered;
  scattered.reserve(packed ? 0 : matches.size());
  for (const Match& match : matches) {
    const at::Tensor& tensor = *leaves[match.leaf].tensor;
    const Part part = std::exchange(sources_.parts.at(match.part), {});  // two leaves never share a result
    if (part.source == kNoLeaf || part.dtype != tensor.scalar_type() || part.bytes != tensor.nbytes() ||
        part.moved_dtype != moved_dtype(leaves[match.leaf])) {
      continue;
    }
    if (may_have_changed && (downloads.may_write(tensor) || !holds_values_of(part, tensor))) continue;
    const Place place = place_of(landed[part.source], lane_) + part.offset;
    const size_t bytes = tensor.numel() * c10::elementSize(part.moved_dtype);
    at::Tensor& result = results[match.leaf];
    if (packed || place.storage.nbytes() == bytes) {
      result = shaped_like(tensor, part.moved_dtype, place.storage, lane_.keys, place.offset);
    } else {
      result = shaped_like(tensor, part.moved_dtype, allocate_device(lane_, bytes), lane_.keys);
      scattered.push_back({{result.storage(), lane_.keys}, place, bytes});
    }
  }
  if (!scattered.empty()) copy_on_device(lane_, scattered);
}

}  // namespace ferry::core
