#include "core/transfer/coalesce.h"

#include <c10/core/InferenceMode.h>

#include "core/memory/aliases.h"
#include "core/memory/free_list.h"

namespace ferry::core {
namespace {

// Byte copies, batched into `_foreach_copy_` calls. That operator launches one kernel per tensor if dtypes are mixed,
// so all copies use one: the widest integer that divides `alignment_bits`, the OR of every size, offset and address.
class WordCopies {
 public:
  WordCopies(const Lane& lane, size_t count, size_t alignment_bits)
      : word_(c10::scalarTypeToTypeMeta(widest_word(alignment_bits))),
        to_(lane.keys, std::min(count, kLongestList)),
        from_(lane.keys, std::min(count, kLongestList)) {}

  // Queues the earlier copies first if the list is full.
  void add(const Place& to, const Place& from, size_t bytes) {
    if (to_.list().size() == kLongestList) queue();
    to_.add(to, bytes, word_);
    from_.add(from, bytes, word_);
  }

  void queue() {
    foreach_copy(to_.list(), from_.list());
    to_.clear();
    from_.clear();
  }

 private:
  // A longer list would outgrow the spare aliases and the CPU's cache, and a kernel takes only a few hundred anyway.
  static constexpr size_t kLongestList = kMostSpares / 2;

  static at::ScalarType widest_word(size_t bits) {
    if (bits % 8 == 0) return at::kLong;
    if (bits % 4 == 0) return at::kInt;
    return bits % 2 == 0 ? at::kShort : at::kByte;
  }

  c10::InferenceMode raw_;
  caffe2::TypeMeta word_;
  Aliases to_;
  Aliases from_;
};

}  // namespace

[[gnu::flatten]] void copy_on_device(const Lane& lane, std::span<const DeviceCopy> copies) {
  const auto address = [](const Place& place) {
    return reinterpret_cast<uintptr_t>(place.storage.data()) | place.offset;
  };
  size_t bits = 0;
  for (const DeviceCopy& copy : copies) bits |= copy.bytes | address(copy.to) | address(copy.from);
  WordCopies words(lane, copies.size(), bits);
  for (const DeviceCopy& copy : copies) words.add(copy.to, copy.from, copy.bytes);
  words.queue();
}

c10::Storage gather(const Lane& lane, const Group& group) {
  c10::Storage buffer = allocate_device(lane, group.bytes);
  const Place start{buffer, lane.keys};
  size_t bits = 0;
  for (const Item& item : group.items) {
    // A storage from DLPack or from_blob may itself start at any element.
    const Place source = place_of(*item.source, lane);
    bits |= item.bytes | source.offset | reinterpret_cast<uintptr_t>(source.storage.data());
  }
  WordCopies copies(lane, group.items.size(), bits);
  for (const Item& item : group.items) {
    if (item.source->is_non_overlapping_and_dense()) {
      copies.add(start + item.offset, place_of(*item.source, lane), item.bytes);
    } else {
      copies.add(start + item.offset, place_of(item.source->clone(), lane), item.bytes);
    }
  }
  copies.queue();
  return buffer;
}

void slice(const Lane& lane, const Group& group, const c10::Storage& buffer, const Results& results) {
  for (const Item& item : group.items) {
    results.of(item) = shaped_like(*item.source, item.dtype, buffer, lane.keys, item.offset);
  }
}

[[gnu::flatten]] void scatter(const Lane& lane, const Group& group, const c10::Storage& buffer,
                              const Results& results) {
  if (group.items.size() == 1) return;  // the buffer is its storage
  size_t bits = 0;
  for (const Item& item : group.items) bits |= item.bytes;
  WordCopies copies(lane, group.items.size(), bits);
  for (const Item& item : group.items) {
    c10::TensorImpl& result = *results.of(item).unsafeGetTensorImpl();
    result.set_storage_keep_dtype(allocate_device(lane, item.bytes));
    result.set_storage_offset(0);
    copies.add({result.storage(), lane.keys}, {buffer, lane.keys, item.offset}, item.bytes);
  }
  copies.queue();
}

void make_empty(const Lane& lane, std::span<const Item> items, const Results& results) {
  for (const Item& item : items) {
    results.of(item) = shaped_like(*item.source, item.dtype, allocate_device(lane, 0), lane.keys);
  }
}

}  // namespace ferry::core
