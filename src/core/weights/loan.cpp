#include "core/weights/loan.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>

namespace ferry::core {

at::Tensor LentWeight::stored() const {
  const c10::DispatchKey key = c10::computeDispatchKey(like.scalar_type(), at::kStrided, memory.device());
  return window->tensor(like, like.scalar_type(), c10::DispatchKeySet(key));
}

at::Tensor LentWeight::cast(SavedCasts* saved) const {
  if (casts.empty()) return stored();
  const EngineOperatorsGuard unseen;
  const at::Tensor values = apply_casts(stored(), casts);
  if (saved != nullptr) return saved->add(values, index, {like.scalar_type(), casts}, version());
  const auto own = c10::make_intrusive<Window>(index, values.storage().nbytes(), values.device(), version());
  own->own(values.storage());
  own->may_close = false;
  return own->tensor(values, values.scalar_type(), values.key_set());
}

const at::Tensor& LentWeight::tensor(SavedCasts* saved) {
  if (tensor_.defined()) return tensor_;
  tensor_ = cast(saved);
  given_ = Window::of(tensor_)->tensor(tensor_, tensor_.scalar_type(), tensor_.key_set());
  return tensor_;
}

void LentWeight::recast(Casts new_casts, SavedCasts* saved) {
  casts = std::move(new_casts);
  if (!tensor_.defined()) return;
  given_ = cast(saved);
  const EngineOperatorsGuard unseen;
  tensor_.set_data(given_);
  tensor_.unsafeGetTensorImpl()->set_version_counter(given_.unsafeGetTensorImpl()->version_counter());
}

bool LentWeight::has_other_data() const {
  return tensor_.defined() &&
         (!tensor_.is_alias_of(given_) || tensor_.storage_offset() != 0 || tensor_.sizes() != given_.sizes() ||
          tensor_.strides() != given_.strides() || tensor_.scalar_type() != given_.scalar_type());
}

void LentWeight::finish_change() {
  c10::VariableVersion counter = like.unsafeGetTensorImpl()->version_counter();
  counter.set_version(counter.current_version() + given_window().versioned_writes());
  window->forget_writes();
}

LentWeight* WeightLoan::find(size_t weight) {
  const auto found = std::ranges::find(weights, weight, &LentWeight::index);
  return found == weights.end() ? nullptr : &*found;
}

}  // namespace ferry::core
