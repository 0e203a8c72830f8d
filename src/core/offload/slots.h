#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>

#include "core/offload/loader.h"

namespace ferry::core {

// A range of device memory that holds one unit, or soon will.
struct WeightSlot {
  // Notes that `stream` reads the slot up to the end of the work that it has queued.
  void mark_read(Lane& lane, c10::Stream stream);

  size_t unit = 0;
  Arena memory;
  size_t offset = 0;
  size_t bytes = 0;
  std::shared_ptr<UnitLoad> load;
  uint64_t forward = 0;  // in which the load was started
  uint64_t last_use = 0;
  size_t borrowers = 0;
  bool valid = true;
  std::vector<std::pair<c10::Stream, Event>> readers;
};

// Divides one allocation into slots of any size.
//
// Note [Reusing a slot]
// The host runs far ahead of the device, so a block has returned long before its kernels read the slot:
//   caller's stream: [block 1 reads the slot, queued]
//   weight stream:   copy block 3 into the slot, at once
// So each load first has the weight stream wait for the readers of whatever it displaces. The part of a displaced slot
// that it leaves free needs no record, since every later load is behind it on that stream.
class SlotTable {
 public:
  using Slot = std::shared_ptr<WeightSlot>;

  explicit SlotTable(Arena memory) : memory_(std::move(memory)) {}

  // Null unless a valid slot holds the unit.
  Slot find(size_t unit) const;

  // A new slot, with a load to submit, in the range that has been idle longest. It displaces neither borrowed slots
  // nor those of `wanted` units, and is null if that leaves no room.
  Slot claim(size_t unit, size_t bytes, c10::function_ref<bool(size_t)> wanted);

  // Makes a slot's contents count for nothing. Its borrowers keep it.
  static void invalidate(WeightSlot& slot);
  // Displaces every slot that is not borrowed.
  void clear();

  void touch(WeightSlot& slot) { slot.last_use = ++clock_; }

  // A slot that is all of `memory`, in no table.
  static Slot standalone(size_t unit, Arena memory);

 private:
  std::optional<size_t> find_room(size_t bytes, c10::function_ref<bool(size_t)> wanted) const;
  void displace(size_t begin, size_t end);

  const Arena memory_;
  std::vector<Slot> slots_;     // by offset
  std::vector<Event> readers_;  // of displaced slots, for the next load to wait for
  uint64_t clock_ = 0;
};

}  // namespace ferry::core
