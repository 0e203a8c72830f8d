#include "core/activations/saved_activation.h"

#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>

#include "core/device/lead.h"
#include "core/transfer/plan.h"

namespace ferry::core {
namespace {

// Below this, the driver calls for a round trip take longer than the copies.
constexpr size_t kSmallestActivation = size_t{128} << 10;

// Whether `tensor` is a shape over a large storage, and letting go of that storage could free it.
bool is_large_activation(const at::Tensor& tensor, const Lane& lane) {
  if (!tensor.has_storage() || tensor.storage().allocator() != lane.allocator) return false;
  const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
  if (base.is_leaf() && base.requires_grad()) return false;
  const NoDispatchModesGuard no_modes;
  const at::Tensor unconjugated = tensor.is_conj() ? tensor.conj() : tensor;
  return is_plain_data(tensor.is_neg() ? unconjugated._neg_view() : unconjugated) &&
         tensor.storage().nbytes() >= kSmallestActivation;
}

// Note [Allocators without record_stream]: such memory is freed only when the device has caught up.
void limit_unfreed_memory(Lane& lane) {
  if (!lane.allocator_records_streams) limit_lead(lane);
}

// The scheduler for a tensor that is saved now, if any may leave.
ActivationScheduler* scheduler_for(c10::Device device) {
  if (is_in_final_backward()) return nullptr;  // a checkpoint is recomputing what it will use at once
  Lane* lane = device.has_index() ? Lane::find(device) : nullptr;
  if (lane == nullptr) {
    if (device.is_cpu() || device.is_meta()) return nullptr;
    TORCH_WARN_ONCE("offload_activations leaves activations on ", device, ", which has no streams or pinned memory.");
    return nullptr;
  }
  if (!lane->is_capturing()) return &ActivationScheduler::of(*lane);
  TORCH_WARN_ONCE("offload_activations leaves the activations of a captured graph on the device.");
  return nullptr;
}

// The schedulers that this thread has saved with.
std::vector<ActivationScheduler*>& saved_on() {
  thread_local std::vector<ActivationScheduler*> schedulers;
  return schedulers;
}

std::unique_ptr<at::ObserverContext> note_streams(const at::RecordFunction& /*operation*/) {
  for (ActivationScheduler* scheduler : saved_on()) {
    if (scheduler->lane.is_usable()) scheduler->note_stream(scheduler->lane.current_stream());
  }
  return nullptr;
}

}  // namespace

SavedActivation::SavedActivation(const at::Tensor& tensor, bool may_leave, ActivationBudget budget)
    : version_counter_(tensor.unsafeGetTensorImpl()->version_counter()),
      saved_version_(version_counter_.current_version()),
      dtype_(tensor.dtype()) {
  ActivationScheduler* scheduler = scheduler_for(tensor.device());
  const bool leaves = scheduler != nullptr && may_leave && is_large_activation(tensor, scheduler->lane);
  if (scheduler != nullptr) {
    release_dropped_inputs(/*thoroughly=*/false);
    scheduler->advance_forward(budget, leaves ? tensor.storage().nbytes() : 0);
    limit_unfreed_memory(scheduler->lane);
  }
  if (!leaves) {
    kept_ = tensor.is_leaf() ? tensor : tensor.tensor_data();  // a node's own output would keep that node alive
    return;
  }
  sizes_.assign(tensor.sizes().begin(), tensor.sizes().end());
  strides_.assign(tensor.strides().begin(), tensor.strides().end());
  offset_ = tensor.storage_offset();
  is_conj_ = tensor.is_conj();
  is_neg_ = tensor.is_neg();
  id_ = scheduler->save(tensor.storage());
  scheduler_ = scheduler;
  input_ = hold_if_input(tensor);
  if (std::ranges::count(saved_on(), scheduler) == 0) saved_on().push_back(scheduler);
}

// If the copies cannot be waited for, the memory is leaked, since that is safe.
SavedActivation::~SavedActivation() {
  if (scheduler_ == nullptr || !scheduler_->lane.is_usable() || is_exiting()) return;  // Note [Fork]
  try {
    scheduler_->release(id_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the device's error reaches its next user
  }
}

at::Tensor SavedActivation::unpack() const {
  TORCH_CHECK(version_counter_.current_version() == saved_version_, "A ", dtype_, " tensor of shape ",
              kept_.defined() && !kept_.is_nested() ? kept_.sizes() : at::IntArrayRef(sizes_),
              " that the backward needs has been modified by an inplace operation: it was saved at version ",
              saved_version_, " and is at version ", version_counter_.current_version(),
              ". Use the operation's out-of-place form, or clone the tensor first.");
  if (scheduler_ == nullptr) return kept_;
  Lane::require_unforked();
  if (at::Tensor reassigned = input_ ? if_reassigned(*input_) : at::Tensor(); reassigned.defined()) return reassigned;
  release_dropped_inputs(/*thoroughly=*/false);
  c10::Storage storage = scheduler_->load(id_);
  const c10::InferenceMode versioned(false);
  auto impl = c10::make_intrusive<c10::TensorImpl>(std::move(storage), scheduler_->lane.keys, dtype_);
  impl->set_sizes_and_strides(at::IntArrayRef(sizes_), at::IntArrayRef(strides_), offset_);
  impl->set_version_counter(version_counter_);
  at::Tensor tensor(std::move(impl));
  tensor._set_conj(is_conj_);
  tensor._set_neg(is_neg_);
  return tensor;
}

StreamWatch::StreamWatch()
    : callback_(
          at::addThreadLocalCallback(at::RecordFunctionCallback(note_streams).scopes({at::RecordScope::FUNCTION}))) {}

StreamWatch::~StreamWatch() { at::removeCallback(callback_); }

void end_offloaded_forward() {
  release_dropped_inputs(/*thoroughly=*/true);
  for (ActivationScheduler* scheduler : ActivationScheduler::all()) {
    if (!scheduler->lane.is_capturing()) scheduler->end_forward();
  }
}

}  // namespace ferry::core
