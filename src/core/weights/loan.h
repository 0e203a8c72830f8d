#pragma once

#include <thread>

#include "core/weights/slots.h"

namespace ferry::core {

// One weight of a loan. It knows whether the borrower has changed it.
class LoanedWeight {
 public:
  // `stored` is the weight on the device, before its casts.
  LoanedWeight(const WeightStore::Weight& weight, at::Tensor stored);

  // The tensor for the borrower, which may write to it or set its data. The first call makes it, and does the casts.
  const at::Tensor& tensor();
  // Gives an unchanged weight other casts. The borrower's tensor stays the same object.
  void recast(Casts casts);
  bool is_changed() const { return tensor_.defined() && (tensor_._version() != 0 || has_other_data()); }
  bool has_other_data() const;
  // Tells autograd that the weight has changed.
  void count_write() { version_.bump(); }

  size_t index;
  size_t unit;

 private:
  c10::VariableVersion version_;
  at::Tensor stored_;
  Casts casts_;
  at::Tensor unchanged_;  // the data that `tensor_` was given
  at::Tensor tensor_;
};

// The slots that one call of a block, or one operation, has borrowed, and the weights that lie in them.
//
// Note [Escaped weights]
// A block may leave a view of a weight behind: in its output, a cache or an attribute. The slot is then refilled, and
// the view shows another block's weights. So each loan gives each weight a new storage. A storage that is still alive
// at the end of the loan has escaped. It is moved to memory of its own, and every view of it follows.
struct WeightLoan {
  // Fills `weights`, slot by slot.
  void make_weights(const Lane& lane, const WeightStore& store);
  // Whether `tensor` is a view of a weight in the slots.
  bool holds(const at::Tensor& tensor) const;
  // Moves the storages that are still alive off the slots, on the loan's stream. It may be retried after an error.
  void move_escaped(const Lane& lane);

  std::vector<SlotTable::Slot> slots;
  std::vector<LoanedWeight> weights;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  std::optional<c10::Stream> stream;
  std::thread::id borrower = std::this_thread::get_id();
};

}  // namespace ferry::core
