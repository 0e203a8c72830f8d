#include "core/handoff/arrival.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>

#include "core/handoff/owning_storage.h"

namespace ferry::core {
namespace {

constexpr size_t kNoTensor = SIZE_MAX;
constexpr size_t kMostViewsSearched = 16;
constexpr size_t kLongestRun = size_t{512} << 10;  // so that the engine coalesces the runs, as it would their tensors

struct SmallTensor {
  const std::byte* memory;
  size_t part;
};

// Adds one source for each run of neighbours in a segment.
void add_runs(std::vector<SmallTensor> tensors, EarlyCopy::Sources& sources) {
  std::ranges::sort(tensors, std::less(), &SmallTensor::memory);
  for (auto next = tensors.begin(); next != tensors.end();) {
    const std::byte* begin = next->memory;
    size_t bytes = 0;
    do {
      EarlyCopy::Part& part = sources.parts[next->part];
      part.source = sources.tensors.size();
      part.offset = next->memory - begin;
      bytes = part.offset + part.bytes;
      ++next;
    } while (next != tensors.end() && next->memory == begin + align_up(bytes) &&
             align_up(bytes) + sources.parts[next->part].bytes <= kLongestRun);
    sources.add(host_tensor(borrow_host(begin, bytes), at::kByte, 0, static_cast<int64_t>(bytes), 1),
                at::ScalarType::Undefined);
  }
}

}  // namespace

// A ticket can be read only once, so an error is kept for the loader.
void Arrival::open() {
  if (error_) std::rethrow_exception(error_);
  if (ticket_.empty()) return;
  try {
    contents_ = read_batch(std::exchange(ticket_, {}));
  } catch (...) {
    error_ = std::current_exception();
    throw;
  }
  first_in_range_.assign(contents_.ranges.size(), kNoTensor);
  next_in_range_.resize(tensor_count());
  for (size_t index = tensor_count(); index-- > 0;) {
    next_in_range_[index] = std::exchange(first_in_range_.at(contents_.layouts[index].range), index);
  }
}

Delivery Arrival::deliver(bool will_collect, bool short_lived) {
  const std::scoped_lock lock(mutex_);
  open();
  std::vector<c10::Storage> storages = contents_.take_storages(short_lived);
  delivered_.reserve(storages.size());
  for (const c10::Storage& storage : storages) {
    auto& tagged = static_cast<BatchStorage&>(*storage.unsafeGetStorageImpl());
    tagged.batch = batch;
    tagged.range = delivered_.size();
    delivered_.emplace_back(storage);
  }
  if (was_collected_ || !will_collect) contents_.segments.reset();
  return {contents_.tensors_over(storages), std::move(contents_.structure), batch};
}

// Whether the tensor is small and contiguous, is not cast, and has its range to itself.
bool Arrival::can_share_a_copy(size_t index, at::ScalarType cast) const {
  const ReceivedBatch::Layout& layout = contents_.layouts[index];
  const BatchWriter::Range& range = contents_.ranges[layout.range];
  const bool is_cast = cast != at::ScalarType::Undefined && cast != layout.dtype && c10::isFloatingType(layout.dtype);
  if (is_cast || range.bytes == 0 || range.bytes > kLongestRun || range.offset % kAlignment != 0) return false;
  if (first_in_range_[layout.range] != index || next_in_range_[index] != kNoTensor || layout.offset != 0) return false;
  int64_t elements = 1;
  for (size_t dim = layout.dims; dim-- > 0; elements *= contents_.sizes(layout)[dim]) {
    if (contents_.sizes(layout)[dim] > 1 && contents_.strides(layout)[dim] != elements) return false;
  }
  return range.bytes == elements * c10::elementSize(layout.dtype);
}

// A private tensor over the memory that the user may have, pinned if possible. Undefined if that has been dropped. The
// user may resize a storage meanwhile, but one from the hand-off keeps its first memory, and a pinned one refuses.
at::Tensor Arrival::delivered_values(size_t index, std::vector<c10::Storage>& owners) const {
  const ReceivedBatch::Layout& layout = contents_.layouts[index];
  const auto hold = [&](const Delivered& delivered, size_t offset) {
    c10::Storage storage(delivered.storage.lock());
    if (!storage) return at::Tensor();
    const size_t bytes = offset + at::detail::computeStorageNbytes(contents_.sizes(layout), contents_.strides(layout),
                                                                   c10::elementSize(layout.dtype));
    owners.push_back(std::move(storage));
    return contents_.tensor_over(layout, borrow_host(delivered.memory, bytes), offset);
  };
  at::Tensor values = hold(delivered_[layout.range], layout.offset);  // first, since it dies once it has been pinned
  std::unique_lock lock(mutex_);
  const auto found = pinned_.find(index);
  const std::optional<Delivered> pinned = found == pinned_.end() ? std::nullopt : std::optional(found->second);
  lock.unlock();  // holding a storage may take the language's lock
  return pinned ? hold(*pinned, 0) : std::move(values);
}

EarlyCopy::Sources Arrival::collect(std::span<const std::optional<at::ScalarType>> casts, bool snapshots) {
  // The bytes are read from the segments if those are still held, and otherwise from the delivered storages.
  struct Owner {
    std::shared_ptr<std::vector<SegmentReader>> segments;
    std::vector<c10::Storage> storages;
  };
  const auto owner = std::make_shared<Owner>();
  {
    const std::scoped_lock lock(mutex_);
    open();
    was_collected_ = true;
    owner->segments = delivered_.empty() ? contents_.segments : std::move(contents_.segments);
  }

  EarlyCopy::Sources sources;
  sources.parts.resize(tensor_count());
  sources.are_snapshots = snapshots;
  sources.owner = owner;
  std::vector<SmallTensor> small;
  small.reserve(tensor_count());
  for (size_t index = 0; index < tensor_count(); ++index) {
    const std::optional<at::ScalarType> cast = casts[index % casts.size()];
    if (!cast) continue;
    if (!owner->segments) {
      if (at::Tensor values = delivered_values(index, owner->storages); values.defined())
        sources.parts[index] = sources.add(std::move(values), *cast);
      continue;
    }
    const ReceivedBatch::Layout& layout = contents_.layouts[index];
    const BatchWriter::Range& range = contents_.ranges[layout.range];
    const std::byte* memory = owner->segments->at(range.segment).data() + range.offset;
    if (can_share_a_copy(index, *cast)) {
      small.push_back({memory, index});
      sources.parts[index] = {kNoLeaf, 0, range.bytes, layout.dtype, layout.dtype};
    } else {
      sources.parts[index] =
          sources.add(contents_.tensor_over(layout, borrow_host(memory, range.bytes), layout.offset), *cast);
    }
  }
  add_runs(std::move(small), sources);
  if (snapshots) std::ranges::transform(sources.tensors, sources.tensors.begin(), snapshot_of);
  return sources;
}

[[gnu::flatten]] std::optional<size_t> Arrival::index_of(const at::Tensor& tensor, size_t range) const {
  size_t index = first_in_range_[range];
  for (size_t views = 0; index != kNoTensor && views < kMostViewsSearched; ++views, index = next_in_range_[index]) {
    const ReceivedBatch::Layout& layout = contents_.layouts[index];
    if (contents_.has_layout(layout, tensor, layout.offset)) return index;
  }
  return std::nullopt;
}

void Arrival::note_pinned(size_t index, const at::Tensor& pinned) {
  const std::scoped_lock lock(mutex_);
  if (pinned_.try_emplace(index, pinned.storage()).second)
    index_of_pinned_[pinned.storage().unsafeGetStorageImpl()] = index;
}

std::optional<size_t> Arrival::index_of_pinned(const at::Tensor& tensor) const {
  const std::scoped_lock lock(mutex_);
  const auto found = index_of_pinned_.find(tensor.storage().unsafeGetStorageImpl());
  if (found == index_of_pinned_.end() || !contents_.has_layout(contents_.layouts[found->second], tensor, 0))
    return std::nullopt;
  return found->second;
}

bool Arrival::has_been_dropped() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::all_of(delivered_, [](const Delivered& range) { return range.storage.expired(); }) &&
         std::ranges::all_of(pinned_, [](const auto& entry) { return entry.second.storage.expired(); });
}

}  // namespace ferry::core
