#include "core/weights/slots.h"

#include <algorithm>

namespace ferry::core {
namespace {

SlotTable::Slot make_slot(size_t unit, Arena memory, size_t offset, size_t bytes) {
  auto slot = std::make_shared<WeightSlot>();
  slot->load = std::make_shared<UnitLoad>();
  slot->unit = slot->load->unit = unit;
  slot->offset = slot->load->offset = offset;
  slot->memory = slot->load->memory = std::move(memory);
  slot->bytes = bytes;
  return slot;
}

}  // namespace

void WeightSlot::mark_read(Lane& lane, c10::Stream stream) {
  auto read = std::ranges::find_if(last_reads, [&](const auto& entry) { return entry.first == stream; });
  if (read == last_reads.end()) read = last_reads.emplace(read, stream, Event());
  read->second.record(lane, stream);
}

bool WeightSlot::has(const std::optional<Rows>& rows) const {
  return !contents.rows || (rows && std::ranges::includes(*contents.rows, *rows));
}

SlotTable::Slot SlotTable::find(size_t unit) const {
  const auto found = std::ranges::find_if(
      slots_, [&](const Slot& slot) { return slot->valid && slot->unit == unit && !slot->contents.is_piece; });
  return found == slots_.end() ? nullptr : *found;
}

std::optional<size_t> SlotTable::find_room(size_t bytes, c10::function_ref<bool(size_t)> wanted) const {
  const size_t capacity = memory_->nbytes();
  if (bytes > capacity) return std::nullopt;
  std::optional<size_t> best;
  uint64_t best_use = 0;
  const auto consider = [&](size_t offset) {
    uint64_t last_use = 0;
    auto next = std::ranges::partition_point(slots_, [&](const Slot& at) { return at->offset + at->bytes <= offset; });
    for (; next != slots_.end() && (*next)->offset < offset + bytes; ++next) {
      const WeightSlot& slot = **next;
      if (slot.borrowers > 0 || (slot.valid && !slot.contents.is_piece && wanted(slot.unit))) return;
      last_use = std::max(last_use, slot.last_use);
    }
    if (best && last_use >= best_use) return;
    best = offset;
    best_use = last_use;
  };
  // The two ends come first, because a slot there leaves the rest in one piece.
  consider(0);
  consider(capacity - bytes);
  for (const Slot& slot : slots_) {
    if (slot->offset + slot->bytes + bytes <= capacity) consider(slot->offset + slot->bytes);
    if (slot->offset >= bytes) consider(slot->offset - bytes);
  }
  return best;
}

void SlotTable::displace(size_t begin, size_t end) {
  std::erase_if(slots_, [&](const Slot& slot) {
    if (slot->borrowers > 0 || slot->offset >= end || slot->offset + slot->bytes <= begin) return false;
    invalidate(*slot);
    for (auto& [stream, event] : slot->last_reads) displaced_reads_.push_back(std::move(event));
    return true;
  });
}

SlotTable::Slot SlotTable::claim(size_t unit, size_t bytes, c10::function_ref<bool(size_t)> wanted) {
  const std::optional<size_t> offset = find_room(bytes, wanted);
  if (!offset) return nullptr;
  displace(*offset, *offset + bytes);
  Slot slot = make_slot(unit, memory_, *offset, bytes);
  touch(*slot);
  slots_.insert(std::ranges::partition_point(slots_, [&](const Slot& at) { return at->offset < *offset; }), slot);
  slot->load->displaced_reads = std::exchange(displaced_reads_, {});  // Note [Reusing a slot]
  return slot;
}

void SlotTable::invalidate(WeightSlot& slot) {
  slot.valid = false;
  if (slot.borrowers == 0) slot.load->unwanted = true;
}

void SlotTable::clear() { displace(0, memory_->nbytes()); }

void SlotTable::invalidate_used() {
  for (const Slot& slot : slots_) {
    if (slot->was_lent && slot->borrowers == 0) invalidate(*slot);
  }
}

size_t SlotTable::borrowed_beside(std::span<const size_t> units) const {
  size_t bytes = 0;
  for (const Slot& slot : slots_) {
    if (slot->borrowers > 0 && std::ranges::count(units, slot->unit) == 0) bytes += slot->bytes;
  }
  return bytes;
}

SlotTable::Slot SlotTable::standalone(size_t unit, Arena memory) {
  const size_t bytes = memory ? memory->nbytes() : 0;
  return make_slot(unit, std::move(memory), 0, bytes);
}

}  // namespace ferry::core
