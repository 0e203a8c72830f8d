#include "core/weights/loan.h"

#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

namespace ferry::core {

LoanedWeight::LoanedWeight(const WeightStore::Weight& weight, at::Tensor stored)
    : index(weight.index),
      unit(weight.unit),
      version_(weight.like.unsafeGetTensorImpl()->version_counter()),
      stored_(std::move(stored)),
      casts_(weight.casts) {}

const at::Tensor& LoanedWeight::tensor() {
  if (tensor_.defined()) return tensor_;
  const c10::InferenceMode versioned(false);
  unchanged_ = apply_casts(stored_, casts_);
  tensor_ = at::Tensor(unchanged_.unsafeGetTensorImpl()->shallow_copy_and_detach(
      c10::VariableVersion(0), /*allow_tensor_metadata_change=*/true));
  return tensor_;
}

void LoanedWeight::recast(Casts casts) {
  casts_ = std::move(casts);
  if (!tensor_.defined()) return;
  const c10::InferenceMode versioned(false);
  unchanged_ = apply_casts(stored_, casts_);
  tensor_.set_data(unchanged_);
}

bool LoanedWeight::has_other_data() const {
  return tensor_.const_data_ptr() != unchanged_.const_data_ptr() || tensor_.strides() != unchanged_.strides() ||
         tensor_.scalar_type() != unchanged_.scalar_type();
}

void WeightLoan::make_weights(const Lane& lane, const WeightStore& store) {
  const c10::InferenceMode versioned(false);
  for (const SlotTable::Slot& slot : slots) {
    for (const WeightStore::Weight& weight : store.weights_of(slot->unit)) {
      c10::Storage storage = window_on(slot->memory, slot->offset + weight.offset, weight.like.nbytes());
      storages.push_back(storage.getWeakStorageImpl());
      weights.emplace_back(weight, shaped_like(weight.like, weight.like.scalar_type(), std::move(storage), lane.keys));
    }
  }
}

bool WeightLoan::holds(const at::Tensor& tensor) const {
  if (!tensor.has_storage()) return false;
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  return std::ranges::any_of(storages, [&](const auto& lent) { return lent.lock().get() == storage; });
}

void WeightLoan::move_escaped(const Lane& lane) {
  for (; !storages.empty(); storages.pop_back()) {
    const c10::Storage escaped(storages.back().lock());
    if (!escaped) continue;
    const c10::StreamGuard guard(*stream);
    const c10::Storage own = allocate_device(lane, escaped.nbytes());
    queue_copy({own, lane.keys}, {escaped, lane.keys}, escaped.nbytes());
    escaped.set_data_ptr_noswap(own.set_data_ptr(c10::DataPtr(nullptr, lane.device)));
  }
}

}  // namespace ferry::core
