#include "core/handoff/arrival.h"

#include <ATen/Context.h>

#include <algorithm>
#include <cstring>

#include "core/handoff/owning_storage.h"

namespace ferry::core {
namespace {

constexpr size_t kNoTensor = SIZE_MAX;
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
    } while (++next != tensors.end() && next->memory == begin + align_up(bytes) &&
             align_up(bytes) + sources.parts[next->part].bytes <= kLongestRun);
    sources.add(host_tensor(borrow_host(begin, bytes), at::kByte, 0, static_cast<int64_t>(bytes), 1),
                at::ScalarType::Undefined);
  }
}

// Without pinned memory the storage stays as it is, and torch reports the shortage when it tries for itself.
void pin_in_place(c10::Storage& storage) {
  try {
    c10::Allocator* allocator = at::globalContext().getPinnedMemoryAllocator();
    c10::DataPtr memory = allocator->allocate(storage.nbytes());
    if (storage.nbytes() > 0) std::memcpy(memory.get(), storage.data(), storage.nbytes());
    storage = c10::intrusive_ptr<c10::StorageImpl>(
        c10::make_intrusive<BatchStorage>(storage.nbytes(), std::move(memory), allocator, /*resizable=*/false));
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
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

Delivery Arrival::deliver(bool pin, bool will_collect, bool short_lived) {
  const std::scoped_lock lock(mutex_);
  open();
  std::vector<c10::Storage> storages = contents_.take_storages(short_lived);
  delivered_.reserve(storages.size());
  for (c10::Storage& storage : storages) {
    if (pin) pin_in_place(storage);
    auto& tagged = static_cast<BatchStorage&>(*storage.unsafeGetStorageImpl());
    tagged.batch = batch;
    tagged.range = delivered_.size();
    delivered_.push_back({storage.getWeakStorageImpl(), static_cast<const std::byte*>(storage.data())});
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

EarlyCopy::Sources Arrival::collect(std::span<const std::optional<at::ScalarType>> casts, bool snapshots) {
  // The bytes are read from the segments if those are still held, and otherwise from the delivered storages.
  struct Owner {
    std::shared_ptr<std::vector<SegmentReader>> segments;
    std::vector<c10::intrusive_ptr<c10::StorageImpl>> storages;
  };
  const auto owner = std::make_shared<Owner>();
  {
    const std::scoped_lock lock(mutex_);
    open();
    was_collected_ = true;
    owner->segments = delivered_.empty() ? contents_.segments : std::move(contents_.segments);
  }
  const auto address_of = [&](size_t index) -> const std::byte* {
    const BatchWriter::Range& range = contents_.ranges[index];
    if (owner->segments) return owner->segments->at(range.segment).data() + range.offset;
    // The user may resize the storage meanwhile. It keeps its first memory all the same.
    return owner->storages.emplace_back(delivered_.at(index).storage.lock()) ? delivered_[index].memory : nullptr;
  };

  EarlyCopy::Sources sources;
  sources.parts.resize(tensor_count());
  sources.are_snapshots = snapshots;
  sources.owner = owner;
  std::vector<SmallTensor> small;
  small.reserve(tensor_count());
  for (size_t index = 0; index < tensor_count(); ++index) {
    const std::optional<at::ScalarType> cast = casts[index % casts.size()];
    const ReceivedBatch::Layout& layout = contents_.layouts[index];
    const size_t bytes = contents_.ranges[layout.range].bytes;
    const std::byte* memory = cast ? address_of(layout.range) : nullptr;
    if (memory == nullptr && !(cast && bytes == 0)) continue;
    if (owner->segments && can_share_a_copy(index, *cast)) {
      small.push_back({memory, index});
      sources.parts[index] = {kNoLeaf, 0, bytes, layout.dtype, layout.dtype};
    } else {
      sources.parts[index] = sources.add(host_tensor(borrow_host(memory, bytes), layout.dtype, layout.offset,
                                                     contents_.sizes(layout), contents_.strides(layout)),
                                         *cast);
    }
  }
  add_runs(std::move(small), sources);
  if (snapshots) std::ranges::transform(sources.tensors, sources.tensors.begin(), snapshot_of);
  return sources;
}

[[gnu::flatten]] std::optional<size_t> Arrival::index_of(const at::Tensor& tensor, size_t range) const {
  for (size_t index = first_in_range_[range]; index != kNoTensor; index = next_in_range_[index]) {
    const ReceivedBatch::Layout& layout = contents_.layouts[index];
    if (layout.offset == tensor.storage_offset() * static_cast<size_t>(tensor.itemsize()) &&
        layout.dtype == tensor.scalar_type() && contents_.sizes(layout) == tensor.sizes() &&
        contents_.strides(layout) == tensor.strides()) {
      return index;
    }
  }
  return std::nullopt;
}

bool Arrival::has_been_dropped() const {
  return std::ranges::all_of(delivered_, [](const Delivered& range) { return range.storage.expired(); });
}

}  // namespace ferry::core
