#include "core/activations/saved_inputs.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include <unordered_map>

#include "core/activations/polling.h"
#include "core/runtime/private_torch.h"
#include "core/runtime/process.h"

namespace ferry::core {

struct SavedInput {
  bool is_reassigned() const { return tensor.defined() && tensor.storage().getWeakStorageImpl() != storage; }

  at::Tensor tensor;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
};

namespace {

// Its mutex guards the tensor of each input too.
struct HeldInputs {
  using Item = std::pair<const c10::TensorImpl*, std::weak_ptr<SavedInput>>;

  std::mutex mutex;
  std::list<Item> items;
  std::unordered_map<const c10::TensorImpl*, std::weak_ptr<SavedInput>> by_tensor;
};

// Drops one round of tensors, and says whether one was a view. That has held its base, which the next round may drop.
bool release_round(bool thoroughly) {
  std::vector<std::shared_ptr<SavedInput>> seen;  // these two die after the unlock, since that may run Python code
  std::vector<at::Tensor> dropped;
  auto& held = per_process<HeldInputs>();
  const std::scoped_lock lock(held.mutex);
  poll(held.items, thoroughly, [&](auto item) {
    const std::shared_ptr<SavedInput>& input = seen.emplace_back(item->second.lock());
    if (input && !input->is_reassigned()) {
      if (!is_sole_owner(input->tensor)) return;
      dropped.push_back(std::move(input->tensor));
    }
    const auto known = held.by_tensor.find(item->first);
    if (known != held.by_tensor.end() && known->second.lock() == input) held.by_tensor.erase(known);
    held.items.erase(item);
  });
  return std::ranges::any_of(dropped, &at::Tensor::is_view);
}

}  // namespace

std::shared_ptr<SavedInput> hold_if_input(const at::Tensor& tensor) {
  const auto& node = tensor.grad_fn();
  if (node && node->sequence_nr() + 1 == at::sequence_number::peek()) return nullptr;
  std::shared_ptr<SavedInput> earlier;
  auto& held = per_process<HeldInputs>();
  const std::scoped_lock lock(held.mutex);
  std::weak_ptr<SavedInput>& known = held.by_tensor[tensor.unsafeGetTensorImpl()];
  earlier = known.lock();
  if (earlier && !earlier->is_reassigned()) return earlier;
  auto input = std::make_shared<SavedInput>(SavedInput{tensor, tensor.storage().getWeakStorageImpl()});
  known = input;
  held.items.emplace_back(tensor.unsafeGetTensorImpl(), input);
  return input;
}

at::Tensor if_reassigned(const SavedInput& input) {
  const std::scoped_lock lock(per_process<HeldInputs>().mutex);
  return input.is_reassigned() ? input.tensor : at::Tensor();
}

void release_dropped_inputs(bool thoroughly) {
  if (release_round(thoroughly)) release_round(thoroughly);
}

}  // namespace ferry::core
