#pragma once

#include <thread>

#include "core/weights/slots.h"
#include "core/weights/window.h"

namespace ferry::core {

// One weight, as it lies in a slot.
struct SlotWeight {
  uint32_t version() const { return static_cast<uint32_t>(like._version()); }

  size_t index;
  size_t unit;
  at::Tensor like;  // as it is stored; it has the weight's version counter
  Casts casts;
  uint64_t revision;
  c10::Storage memory;
  size_t offset;
  bool was_held = false;  // its window, when the slot was first lent, so by an earlier graph
};

// Keeps one window per weight, for as long as something holds it, and points the windows of a unit at its slot while
// the unit is lent: Note [Windows]. Loans that overlap share the slot. The caller holds the scheduler's lock.
class WindowTable {
 public:
  // Without a lane, slots have no memory of their own, and each weight is a plain copy.
  WindowTable(c10::Device device, Lane* lane, const WeightStore& store);

  // The slot that the unit's windows show now, or null.
  const SlotTable::Slot& slot_of(size_t unit) const { return units_[unit].slot; }
  bool is_shown_to(size_t unit, std::thread::id thread) const;

  // Adds a loan of `slot`, whose load has been queued, and returns its weights. They stay valid until `remove_loan`.
  const std::vector<SlotWeight>& add_loan(const SlotTable::Slot& slot, std::thread::id borrower);
  Window::Pointer window_of(const SlotWeight& weight);
  // After the last loan, each window that is still held closes, and then keeps `owner` alive, or leaves. Its copy is
  // queued on `stream`. If that fails, the window closes instead, and this throws.
  void remove_loan(size_t unit, std::thread::id borrower, std::optional<c10::Stream> stream, bool made_nodes,
                   const std::shared_ptr<const void>& owner);

  // For a weight that is shown: later loans of the same slot get these casts.
  void set_casts(size_t weight, const Casts& casts);
  // Call it before the stored bytes become those of another tensor. Views keep the old ones, so the window leaves.
  void retire(size_t weight);
  // Reading a closed window of the unit raises `reason` from now on.
  void explain(size_t unit, const std::string& reason);

 private:
  struct Unit {
    SlotTable::Slot slot;
    std::vector<SlotWeight> weights;
    std::vector<std::thread::id> borrowers;
    bool has_nodes = false;
    bool has_had_two_threads = false;
  };
  struct Weight {
    Window::WeakPointer window{Window::Pointer()};
    bool must_leave = false;
  };

  void show(const SlotTable::Slot& slot);
  c10::Storage plain_copy(size_t weight) const;
  void leave(Window& window, const Unit& unit);

  const c10::Device device_;
  Lane* const lane_;
  const WeightStore& store_;
  std::vector<Unit> units_;
  std::vector<Weight> weights_;
};

}  // namespace ferry::core
