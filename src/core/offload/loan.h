#pragma once

#include <thread>

#include "core/offload/slots.h"

namespace ferry::core {

// The slots that one call of a block has borrowed, and the weight tensors that point into them.
//
// Note [Escaped weights]
// A block may leave a view of a weight behind: in its output, a cache or an attribute. The slot is then refilled, and
// the view shows another block's weights. So each loan gives each weight a new storage. A storage that is still alive
// at the end of the loan has escaped. It is moved to memory of its own, and every view of it follows.
struct WeightLoan {
  // Makes a tensor for each weight, slot by slot.
  std::vector<at::Tensor> make_tensors(const Lane& lane, const WeightStore& store);
  // Whether `tensor` is a view of one of those tensors.
  bool holds(const at::Tensor& tensor) const;
  // Moves the storages that are still alive off the slots, on the loan's stream. It may be retried after an error.
  void move_escaped(const Lane& lane);

  std::vector<SlotTable::Slot> slots;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  std::optional<c10::Stream> stream;
  std::thread::id borrower = std::this_thread::get_id();
};

}  // namespace ferry::core
