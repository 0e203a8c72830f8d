#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>

#include "core/weights/uploader.h"

namespace ferry::core {

// A range of device memory that holds one unit, or soon will.
struct WeightSlot {
  // Records that the work queued so far on `stream` may read the slot.
  void mark_read(Lane& lane, c10::Stream stream);

  // Whether it holds these rows, or soon will. None stands for all.
  bool has(const std::optional<Rows>& rows) const;

  size_t unit = 0;
  RowSelection contents;
  Arena memory;
  size_t offset = 0;
  size_t bytes = 0;
  std::shared_ptr<UnitLoad> load;
  uint64_t generation = 0;  // the scheduler's, when it started the load
  uint64_t last_use = 0;
  size_t borrowers = 0;
  bool was_lent = false;
  bool valid = true;
  std::atomic<bool> is_overwritten{false};                // the store is known to have other values
  std::vector<std::pair<c10::Stream, Event>> last_reads;  // one per stream
};

// Divides one allocation into slots of any size.
//
// Note [Reusing a slot]
// The host runs far ahead of the device, so a block has returned long before its kernels read the slot:
//   caller's stream: [block 1 reads the slot, queued]
//   weight stream:   copy block 3 into the slot, at once
// So the weight stream waits for the last reads of every slot that a load displaces. If the load covers only part of
// such a slot, the rest is safe too, because every later load is behind this one on the weight stream.
class SlotTable {
 public:
  using Slot = std::shared_ptr<WeightSlot>;

  explicit SlotTable(Arena memory) : memory_(std::move(memory)) {}

  // Null unless a valid slot has the unit's whole layout. It may lack rows.
  Slot find(size_t unit) const;

  // Makes a slot in the range that has been idle longest. The caller submits its load. Borrowed slots and those of
  // `wanted` units are never displaced, and the result is null if that leaves no room.
  Slot claim(size_t unit, size_t bytes, c10::function_ref<bool(size_t)> wanted);

  // Marks a slot's contents as stale, so that `find` skips it. Its current borrowers keep it.
  static void invalidate(WeightSlot& slot);
  // Displaces every slot that is not borrowed.
  void clear();
  // Invalidates every slot that has been lent, and is not now.
  void invalidate_used();

  // The bytes of the borrowed slots, other than those of `units`.
  size_t borrowed_beside(std::span<const size_t> units) const;

  void touch(WeightSlot& slot) { slot.last_use = ++clock_; }

  // A slot outside any table that covers all of `memory`, which is null on a device without a lane.
  static Slot standalone(size_t unit, Arena memory);

 private:
  std::optional<size_t> find_room(size_t bytes, c10::function_ref<bool(size_t)> wanted) const;
  void displace(size_t begin, size_t end);

  const Arena memory_;
  std::vector<Slot> slots_;             // by offset
  std::vector<Event> displaced_reads_;  // the last reads of displaced slots, for the next load to wait for
  uint64_t clock_ = 0;
};

}  // namespace ferry::core
