#pragma once

#include <algorithm>

#include "core/weights/saved_casts.h"

namespace ferry::core {

// One weight of a loan. It knows whether the borrower has changed it.
class LentWeight : public SlotWeight {
 public:
  LentWeight(const SlotWeight& weight, Window::Pointer window) : SlotWeight(weight), window(std::move(window)) {}

  // The weight as it lies in the slot, before its casts.
  at::Tensor stored() const;
  // The tensor for the borrower, which may write to it or set its data. The first call makes it, and does the casts.
  // They go into `saved`, if that is given.
  const at::Tensor& tensor(SavedCasts* saved);
  // Gives an unchanged weight other casts. The borrower's tensor stays the same object.
  void recast(Casts new_casts, SavedCasts* saved);
  // For a write to `tensor` that no version counter sees.
  void note_write() { given_window().note_write(); }

  bool is_changed() const { return given_window().is_written() || has_other_data(); }
  bool has_other_data() const;
  // The changed values, on the device.
  at::Tensor values() const { return tensor_.defined() ? tensor_ : stored(); }
  // Call it once they are in the store. It tells autograd of a write that it would have seen in a resident weight.
  void finish_change();

  Window::Pointer window;

 private:
  Window& given_window() const { return given_.defined() ? *Window::of(given_) : *window; }
  at::Tensor cast(SavedCasts* saved) const;

  at::Tensor given_;  // the data that `tensor_` was given
  at::Tensor tensor_;
};

// The slots that one pass through a block, or one operation, has borrowed, and the weights that lie in them.
struct WeightLoan {
  // Null unless the weight is part of the loan.
  LentWeight* find(size_t weight);
  bool lacks_rows(size_t unit) const { return std::ranges::count(partial_units, unit) > 0; }

  RowSelection wanted;  // of units of experts, and of any unit if it is a piece
  std::vector<SlotTable::Slot> slots;
  std::vector<size_t> partial_units;  // of which the borrower has not got all rows
  bool was_handed_out = false;
  std::vector<at::Tensor> pieces;  // in place of `weights`, if it is a piece
  size_t shown_slots = 0;          // so many at the front are in the window table
  std::vector<LentWeight> weights;
  bool joins_another = false;  // a slot of it was lent already
  std::optional<c10::Stream> stream;
  std::thread::id borrower = std::this_thread::get_id();
};

}  // namespace ferry::core
