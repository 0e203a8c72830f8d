// A ticket is the range of the batch's description, followed by the ids of its segments. A description is the ranges
// that become storages, then each tensor's TensorLayout with its sizes and strides, and then the structure.
#include "core/handoff/handoff.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <c10/util/strides.h>
#include <sys/mman.h>

#include <algorithm>

#include "core/handoff/owning_storage.h"
#include "core/memory/host_cache.h"
#include "core/memory/host_copy.h"
#include "core/transfer/plan.h"

namespace ferry::core {
namespace {

// Views that skip more than they use, such as a column of a dataset's table, are made dense instead of copied with
// their gaps.
constexpr size_t kMostCopiedPerUsedByte = 2;

struct TensorLayout {
  size_t range;
  size_t offset;  // in the range
  int32_t dtype;
  int32_t dims;
};

// Keeps a segment from reuse while one of the worker's own tensors lies in it.
using StorageInSegment = OwningStorage<std::shared_ptr<Segment>>;

// For each turn of `BatchWriter::empty` in this worker's last batch, whether that tensor became part of the batch.
struct KeptLastTime {
  std::vector<bool> turns;
};

// Memory of the worker's own. Large blocks from malloc would fragment its heap, where torch's stacks in a worker do
// not.
c10::Storage allocate_temporary(size_t bytes) {
  if (bytes < kSmallestCachedBytes) return allocate_host(bytes, /*aligned=*/false);
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw_shared_memory_error("allocate", bytes);
  return OwningStorage<std::shared_ptr<void>>::make(pages, bytes, pages,
                                                    [bytes](void* mapped) { munmap(mapped, bytes); });
}

// How far the tensor's last byte is from its first.
size_t extent_of(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return tensor.nbytes();
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

template <class T>
void append(std::string& text, const T* items, size_t count = 1) {
  text.append(reinterpret_cast<const char*>(items), count * sizeof(T));
}

// Removes `count` items from the front of `text`.
template <class T>
void consume(std::string_view& text, T* items, size_t count = 1) {
  const size_t bytes = count * sizeof(T);
  TORCH_CHECK(bytes <= text.size(), "The description of a batch from a DataLoader worker is cut short.");
  text.copy(reinterpret_cast<char*>(items), bytes);
  text.remove_prefix(bytes);
}

template <class T>
T consume(std::string_view& text) {
  T item{};
  consume(text, &item);
  return item;
}

}  // namespace

// An added tensor, the bytes of its storage that it spans, and where it ends up.
struct BatchWriter::Entry {
  const at::Tensor* tensor;
  const c10::StorageImpl* storage;
  size_t begin;
  size_t end;
  size_t range = 0;
  size_t offset = 0;
  bool made_dense = false;  // it has lost its gaps
};

bool can_hand_off(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || tensor.requires_grad() || !is_plain_data(tensor)) return false;
  return tensor.numel() == 0 ||
         tensor.storage_offset() * tensor.itemsize() + extent_of(tensor) <= tensor.storage().nbytes();
}

BatchWriter::Range BatchWriter::allocate(size_t bytes) {
  if (segments_.empty() || !segments_.back()->has_room_for(bytes)) {
    segments_.push_back(per_process<SegmentPool>().acquire(bytes, written_));
  }
  written_ += align_up(bytes);
  return {segments_.size() - 1, segments_.back()->allocate(bytes), bytes};
}

at::Tensor BatchWriter::empty(at::IntArrayRef sizes, at::ScalarType dtype) {
  const size_t bytes = at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(dtype));
  const std::vector<bool>& kept = per_process<KeptLastTime>().turns;
  c10::Storage storage;
  if (!makes_temporaries_ || (made_.size() < kept.size() && kept[made_.size()])) {
    std::byte* memory = address_of(allocate(bytes));
    storage = StorageInSegment::make(memory, bytes, segments_.back());
  } else {
    storage = allocate_temporary(bytes);
  }
  if (makes_temporaries_) made_.push_back(storage.getWeakStorageImpl());
  return host_tensor(std::move(storage), dtype, 0, sizes, c10::contiguous_strides(sizes));
}

at::Tensor BatchWriter::stack(at::TensorList samples) {
  const at::Tensor& first = samples.front();
  const auto is_like_first = [&first](const at::Tensor& sample) {
    return can_hand_off(sample) && sample.dtype() == first.dtype() && sample.sizes() == first.sizes();
  };
  if (!std::ranges::all_of(samples, is_like_first)) return {};

  at::DimVector sizes{static_cast<int64_t>(samples.size())};
  sizes.append(first.sizes().begin(), first.sizes().end());
  at::Tensor stacked = empty(sizes, first.scalar_type());
  c10::SmallVector<HostCopy, 8> copies;
  for (int64_t index = 0; index < sizes[0]; ++index) {
    const at::Tensor& sample = samples[index];
    if (sample.is_contiguous()) {
      copies.push_back({static_cast<std::byte*>(stacked.mutable_data_ptr()) + index * sample.nbytes(),
                        sample.const_data_ptr(), sample.nbytes()});
    } else {
      stacked.select(0, index).copy_(sample);
    }
  }
  copy_for_another_process({copies.data(), copies.size()});
  return stacked;
}

size_t BatchWriter::add(const at::Tensor& tensor) {
  const auto [known, is_new] = indices_.emplace(tensor.unsafeGetTensorImpl(), tensors_.size());
  if (is_new) tensors_.push_back(tensor);
  return known->second;
}

// Views that overlap in one storage get one range, so they are views of each other in the loader too.
std::vector<BatchWriter::Range> BatchWriter::write_tensors(std::vector<Entry>& entries) {
  std::vector<Entry*> sorted;
  sorted.reserve(entries.size());
  for (Entry& entry : entries) sorted.push_back(&entry);
  std::ranges::sort(sorted, {}, [](const Entry* entry) { return std::pair(entry->storage, entry->begin); });

  std::vector<Range> ranges;
  std::vector<HostCopy> copies;
  for (auto first = sorted.begin(), last = first; first != sorted.end(); first = last) {
    const c10::StorageImpl& storage = *(*first)->storage;
    size_t end = 0;
    size_t used = 0;
    size_t widest = 1;
    do {
      end = std::max(end, (*last)->end);
      used += std::min((*last)->tensor->nbytes(), (*last)->end - (*last)->begin);
      widest = std::max<size_t>(widest, (*last)->tensor->itemsize());
      ++last;
    } while (last != sorted.end() && (*last)->storage == &storage && (*last)->begin < end);
    const std::span views(first, last);
    const size_t begin = views[0]->begin / widest * widest;
    const std::byte* source = static_cast<const std::byte*>(storage.data()) + begin;

    const std::shared_ptr<Segment>* owner = StorageInSegment::owner_of(storage);
    const auto home = owner == nullptr ? segments_.end() : std::ranges::find(segments_, *owner);
    if (home != segments_.end()) {
      ranges.emplace_back(home - segments_.begin(), source - (*home)->mapping.data(), end - begin);
    } else if (end - begin <= kMostCopiedPerUsedByte * used) {
      copies.push_back({address_of(ranges.emplace_back(allocate(end - begin))), source, end - begin});
    } else {
      for (Entry* view : views) {
        const at::Tensor& tensor = *view->tensor;
        view->range = ranges.size();
        view->made_dense = true;
        pack_on_host(address_of(ranges.emplace_back(allocate(tensor.nbytes()))), tensor.scalar_type(), tensor, 0,
                     tensor.numel());
      }
      continue;
    }
    for (Entry* view : views) {
      view->range = ranges.size() - 1;
      view->offset = view->begin - begin;
    }
  }
  copy_for_another_process(copies);
  return ranges;
}

// A tensor of which the batch has only a small part counts as a temporary.
void BatchWriter::note_what_was_kept(const std::vector<Entry>& entries) const {
  if (!makes_temporaries_) return;
  ska::flat_hash_map<const c10::StorageImpl*, size_t> used;
  for (size_t index = 0; !made_.empty() && index < entries.size(); ++index) {
    used[entries[index].storage] += entries[index].tensor->nbytes();
  }
  std::vector<bool>& kept = per_process<KeptLastTime>().turns;
  kept.clear();
  for (const auto& made : made_) {
    const auto storage = made.lock();
    kept.push_back(storage && storage->nbytes() <= kMostCopiedPerUsedByte * used[storage.get()]);
  }
}

std::string BatchWriter::finish(std::string_view structure) {
  std::vector<Entry> entries;
  entries.reserve(tensors_.size());
  for (const at::Tensor& tensor : tensors_) {
    const size_t begin = tensor.numel() == 0 ? 0 : tensor.storage_offset() * tensor.itemsize();
    entries.push_back({&tensor, tensor.storage().unsafeGetStorageImpl(), begin, begin + extent_of(tensor)});
  }
  note_what_was_kept(entries);
  const std::vector<Range> ranges = write_tensors(entries);

  std::string table;
  const std::array counts{ranges.size(), entries.size()};
  append(table, &counts);
  append(table, ranges.data(), ranges.size());
  for (const Entry& entry : entries) {
    const at::Tensor& tensor = *entry.tensor;
    const TensorLayout layout{entry.range, entry.offset, static_cast<int32_t>(tensor.scalar_type()),
                              static_cast<int32_t>(tensor.dim())};
    append(table, &layout);
    append(table, tensor.sizes().data(), layout.dims);
    if (entry.made_dense && !tensor.is_non_overlapping_and_dense()) {
      append(table, at::infer_dense_strides(tensor.sizes(), tensor.strides()).data(), layout.dims);
    } else {
      append(table, tensor.strides().data(), layout.dims);
    }
  }
  const Range description = allocate(table.size() + structure.size());
  auto* text = reinterpret_cast<char*>(address_of(description));
  structure.copy(text + table.copy(text, table.size()), structure.size());

  std::string ticket;
  append(ticket, &description);
  for (const auto& segment : segments_) append(ticket, &segment->id);
  per_process<SegmentPool>().send(segments_);
  *this = {};
  return ticket;
}

ReceivedBatch read_batch(std::string_view ticket) {
  const auto where = consume<BatchWriter::Range>(ticket);
  ReceivedBatch batch;
  batch.segments = std::make_shared<std::vector<SegmentReader>>();
  while (!ticket.empty()) batch.segments->emplace_back(consume<SegmentId>(ticket));
  std::string_view description(reinterpret_cast<const char*>(batch.address_of(where)), where.bytes);

  const auto [range_count, tensor_count] = consume<std::array<size_t, 2>>(description);
  batch.ranges.resize(range_count);
  consume(description, batch.ranges.data(), range_count);
  batch.shapes.reserve(4 * tensor_count);
  batch.layouts.reserve(tensor_count);
  while (batch.layouts.size() < tensor_count) {
    const auto layout = consume<TensorLayout>(description);
    const size_t first = batch.shapes.size();
    const size_t dims = layout.dims;
    batch.layouts.push_back({layout.range, layout.offset, static_cast<at::ScalarType>(layout.dtype), first, dims});
    batch.shapes.resize(first + 2 * dims);
    consume(description, batch.shapes.data() + first, 2 * dims);
  }
  batch.structure = description;
  return batch;
}

std::vector<c10::Storage> ReceivedBatch::take_storages(bool short_lived) const {
  constexpr size_t kCacheLine = 64;
  const auto is_pooled = [short_lived](const BatchWriter::Range& range) {
    return short_lived && range.bytes < kSmallestLentRange;
  };
  size_t batch_bytes = 0;
  size_t pooled_bytes = 0;
  for (const BatchWriter::Range& range : ranges) {
    batch_bytes += range.bytes;
    if (is_pooled(range)) pooled_bytes += align_up(range.bytes, kCacheLine);
  }
  const c10::Storage pool = allocate_host(pooled_bytes, /*aligned=*/false);
  auto* next = static_cast<std::byte*>(pool.mutable_data());
  std::vector<c10::Storage> storages;
  storages.reserve(ranges.size());
  for (const BatchWriter::Range& range : ranges) {
    if (is_pooled(range)) {
      std::copy_n(address_of(range), range.bytes, next);
      storages.push_back(OwningStorage<c10::Storage>::make(next, range.bytes, pool));
      next += align_up(range.bytes, kCacheLine);
    } else {
      storages.push_back(segments->at(range.segment).take(range.offset, range.bytes, batch_bytes));
    }
  }
  return storages;
}

[[gnu::flatten]] std::vector<at::Tensor> ReceivedBatch::tensors_over(std::span<const c10::Storage> storages) const {
  std::vector<at::Tensor> tensors;
  tensors.reserve(layouts.size());
  for (const Layout& layout : layouts) {
    tensors.push_back(tensor_over(layout, storages[layout.range], layout.offset));
  }
  return tensors;
}

}  // namespace ferry::core
