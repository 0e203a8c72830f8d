#include "core/offload/loan.h"

#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

namespace ferry::core {

std::vector<at::Tensor> WeightLoan::make_tensors(const Lane& lane, const WeightStore& store) {
  const c10::InferenceMode versioned(false);  // so that the borrower can tell whether a weight was written to
  std::vector<at::Tensor> tensors;
  for (const SlotTable::Slot& slot : slots) {
    for (const WeightStore::Weight& weight : store.weights_of(slot->unit)) {
      c10::Storage storage = window_on(slot->memory, slot->offset + weight.offset, weight.like.nbytes());
      storages.push_back(storage.getWeakStorageImpl());
      tensors.push_back(shaped_like(weight.like, weight.like.scalar_type(), std::move(storage), lane.keys));
    }
  }
  return tensors;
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
