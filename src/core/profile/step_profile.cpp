#include "core/profile/step_profile.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "core/runtime/private_torch.h"

namespace ferry::core {
namespace {

constexpr std::chrono::milliseconds kBetweenMarks{1};
// Past these, a step's time is still counted, but more coarsely, and further steps are not.
constexpr size_t kMostMarksPerStep = 8192;
constexpr size_t kMostPendingMarks = 32768;

// Their results have a value or a shape that the host must know.
constexpr std::array<std::string_view, 8> kWaitingOperators{"aten::_local_scalar_dense",
                                                            "aten::nonzero",
                                                            "aten::masked_select",
                                                            "aten::equal",
                                                            "aten::_unique2",
                                                            "aten::unique_dim",
                                                            "aten::unique_consecutive",
                                                            "aten::bincount"};
constexpr std::array<std::pair<std::string_view, double StepTimes::*>, 6> kTransferScopes{
    {{"ferry::upload", &StepTimes::uploads},
     {"ferry::land", &StepTimes::uploads},
     {"ferry::download", &StepTimes::downloads},
     {"ferry::wait_for_download", &StepTimes::downloads},
     {"ferry::peer", &StepTimes::between_devices},
     {"ferry::wait_for_weights", &StepTimes::weights}}};

std::atomic<StepProfile*> active_profile{nullptr};

// What this thread is inside of.
struct Nesting {
  int operators = 0;        // on the device
  int explained = 0;        // copies, waits and the engine's scopes, whose inner operators say nothing new
  Clock::time_point began;  // the outermost operator
};
thread_local Nesting nesting;

std::optional<c10::Device> accelerator_in(c10::ArrayRef<const c10::IValue> values) {
  for (const c10::IValue& given : values) {
    const c10::IValue value = given.isTensorList() && !given.toListRef().empty() ? given.toListRef()[0] : given;
    const bool has_device = value.isTensor() && value.toTensor().defined();
    if (!has_device && !value.isDevice()) continue;
    const c10::Device device = has_device ? value.toTensor().device() : value.toDevice();
    if (!device.is_cpu() && !device.is_meta() && device.has_index()) return device;
  }
  return std::nullopt;
}

// An argument that only names a device may name one that does not exist, and so may a fake tensor.
bool has_real_tensor_on(c10::Device device, c10::ArrayRef<const c10::IValue> values) {
  return std::ranges::any_of(values, [&](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() && value.toTensor().device() == device &&
           !value.toTensor().key_set().has(c10::DispatchKey::Python);
  });
}

double seconds_of(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace

class StepProfile::Operator : public at::ObserverContext {
 public:
  Clock::time_point began = Clock::now();
  bool has_own_phase = false;
  bool is_on_device = false;
  bool explains = false;
  bool waits = false;
  bool is_upload = false;
};

StepProfile::StepProfile(OnWait on_wait) : on_wait_(std::move(on_wait)) {
  StepProfile* none = nullptr;
  TORCH_CHECK(active_profile.compare_exchange_strong(none, this), "A profile is running already.");
  callback_ = at::addGlobalCallback(
      at::RecordFunctionCallback(before, after).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

StepProfile::~StepProfile() { close(); }

void StepProfile::close() {
  StepProfile* self = this;
  if (active_profile.compare_exchange_strong(self, nullptr)) at::removeCallback(callback_);
}

std::unique_ptr<at::ObserverContext> StepProfile::before(const at::RecordFunction& function) {
  StepProfile* profile = active_profile;
  return profile == nullptr || nesting.explained > 0 ? nullptr : profile->enter(function);
}

void StepProfile::after(const at::RecordFunction& /*function*/, at::ObserverContext* context) {
  if (context == nullptr) return;
  const auto& ended = *static_cast<Operator*>(context);
  nesting.operators -= ended.is_on_device ? 1 : 0;
  nesting.explained -= ended.explains ? 1 : 0;
  if (StepProfile* profile = active_profile) profile->leave(ended);
}

std::unique_ptr<StepProfile::Operator> StepProfile::enter(const at::RecordFunction& function) {
  const std::string_view name = function.name();
  const bool is_engines = name.starts_with("ferry::");
  const c10::ArrayRef<const c10::IValue> inputs = function.inputs();
  const bool may_wait = std::ranges::count(kWaitingOperators, name) > 0;
  const bool is_copy = name == "aten::copy_" && inputs.size() > 2;
  if (nesting.operators > 0 && !is_engines && !may_wait && !is_copy) return nullptr;
  const std::optional<c10::Device> device = accelerator_in(inputs);
  if (!device && !is_engines) return nullptr;

  if (std::this_thread::get_id() != loop_thread_.load() && !is_in_backward()) return nullptr;
  const std::scoped_lock lock(mutex_);
  if (is_choosing_device_ && device && has_real_tensor_on(*device, inputs)) {
    device_ = device;
    is_choosing_device_ = false;
  }
  auto entered = std::make_unique<Operator>();
  Phase own = nullptr;
  if (is_engines) {
    entered->explains = name != "ferry::flatten" && name != "ferry::rebuild";  // those run the user's own `to`
    for (const auto& [scope, phase] : kTransferScopes) own = name == scope ? phase : own;
    entered->waits = own == &StepTimes::downloads;
  } else if (is_copy && inputs[0].toTensor().device() != inputs[1].toTensor().device()) {
    const at::Tensor& to = inputs[0].toTensor();
    const at::Tensor& from = inputs[1].toTensor();
    entered->explains = true;
    entered->waits = !inputs[2].toBool() && to.is_cpu() != from.is_cpu();
    entered->is_upload = from.is_cpu();
    own = phase_of_copy(to, from);
    step_.times.plain_bytes += static_cast<double>(to.numel() * to.itemsize());
  } else if (may_wait) {
    entered->explains = entered->waits = true;
    own = &StepTimes::compute;
  }
  entered->is_on_device = nesting.operators == 0 && (device || entered->explains);
  entered->has_own_phase = own != nullptr;
  if (own != nullptr && open_phases_++ == 0) interrupted_ = phase_;
  const bool is_due = entered->is_on_device && !is_simulated_ && entered->began - phase_began_ > kBetweenMarks;
  if (own != nullptr || is_due) switch_to(own != nullptr ? own : phase_);
  if (entered->is_on_device) nesting.began = entered->began;
  nesting.operators += entered->is_on_device ? 1 : 0;
  nesting.explained += entered->explains ? 1 : 0;
  return entered;
}

// No mark says when another device has finished its kernels, so a download from there is mostly a wait for those.
StepProfile::Phase StepProfile::phase_of_copy(const at::Tensor& to, const at::Tensor& from) const {
  if (from.is_cpu()) return &StepTimes::plain_uploads;
  if (!to.is_cpu()) return &StepTimes::between_devices;
  return from.device() == device_ ? &StepTimes::downloads : &StepTimes::compute;
}

void StepProfile::leave(const Operator& ended) {
  {
    const std::scoped_lock lock(mutex_);
    if (ended.is_on_device) in_operators_ += Clock::now() - std::max(ended.began, phase_began_);
    open_phases_ -= ended.has_own_phase ? 1 : 0;
    if (ended.has_own_phase && open_phases_ == 0) switch_to(interrupted_);
  }
  if (ended.waits) on_wait_(seconds_of(Clock::now() - ended.began), ended.is_upload);
}

// Note [What a step waits for]
void StepProfile::switch_to(Phase next) {
  const Phase ended = std::exchange(phase_, next);
  if (!stream_ || lane_->is_capturing()) return;
  const LaneGuard guard(*lane_);
  if (stream_->id() != 0 && stream_is_capturing(*stream_).value_or(false)) return;
  const Clock::time_point now = Clock::now();
  const Clock::time_point began = std::exchange(phase_began_, now);
  const Clock::time_point left_host = nesting.operators > 0 ? nesting.began : now;
  const Clock::duration on_host = left_host - began - std::exchange(in_operators_, {});
  const bool is_in_model = ended == &StepTimes::host;
  if (is_simulated_ && !step_.marks.empty()) {
    step_.length += seconds_of(now - began);
    if (is_in_model || ended == &StepTimes::source) step_.times.*ended += std::max(seconds_of(on_host), 0.0);
  }
  if (step_.marks.size() >= kMostMarksPerStep) step_.marks.pop_back();
  const bool has_computed = is_in_model && (is_simulated_ || (step_.weight > 0 && !stream_->query()));
  step_.marks.push_back({TimedEvent(*lane_, *stream_), has_computed ? &StepTimes::compute : ended});
}

std::optional<c10::Device> StepProfile::device() {
  const std::scoped_lock lock(mutex_);
  return device_;
}

void StepProfile::begin_step(size_t weight, bool is_simulated, bool is_warm_up) {
  const std::optional<c10::Device> used = device();
  Lane* lane = used ? Lane::find(*used) : nullptr;
  const std::scoped_lock lock(mutex_);
  collect();
  const bool is_marked = pending_marks_ < kMostPendingMarks;
  const bool is_observed = is_marked && weight > 0;
  is_choosing_device_ |= is_warm_up;
  if (active_profile == this) is_observed || !used ? at::reenableCallback(callback_) : at::disableCallback(callback_);
  loop_thread_ = std::this_thread::get_id();
  is_simulated_ = is_simulated;
  lane_ = lane;
  step_ = {.weight = weight, .is_warm_up = is_warm_up};
  stream_ = is_marked && lane != nullptr ? std::optional(lane->current_stream()) : std::nullopt;
  switch_to(&StepTimes::host);
}

void StepProfile::end_step(bool counts) {
  const std::scoped_lock lock(mutex_);
  if (counts) switch_to(&StepTimes::host);
  if (counts && stream_ && step_.marks.size() > 1) {
    pending_marks_ += step_.marks.size();
    pending_.push_back(std::exchange(step_, {}));
  }
  stream_.reset();
}

void StepProfile::leave_epoch() {
  const std::scoped_lock lock(mutex_);
  if (active_profile == this) at::reenableCallback(callback_);
  step_.weight = 1;
  step_.times.steps = 0;
}

void StepProfile::set_activity(Activity activity) {
  const std::scoped_lock lock(mutex_);
  const Phase outside_source = activity == Activity::Other ? &StepTimes::host : &StepTimes::compute;
  switch_to(activity == Activity::Source ? &StepTimes::source : outside_source);
}

void StepProfile::collect() {
  for (; !pending_.empty() && pending_.front().marks.back().event.has_passed(); pending_.pop_front()) {
    auto& [marks, times, weight, is_warm_up, length] = pending_.front();
    for (size_t mark = 1; mark < marks.size(); ++mark) {
      const double seconds = marks[mark - 1].event.seconds_until(marks[mark].event);
      times.*marks[mark].phase += seconds;
      length += seconds;
    }
    StepEstimate& estimate = estimates_[is_warm_up ? 0 : 1];
    times.steps > 0 ? estimate.add(times, length, static_cast<double>(weight)) : estimate.add_between_steps(times);
    pending_marks_ -= marks.size();
  }
}

void StepProfile::forget() {
  const std::scoped_lock lock(mutex_);
  pending_.clear();
  pending_marks_ = 0;
  estimates_ = {};
}

bool StepProfile::lacks_samples() {
  const std::scoped_lock lock(mutex_);
  collect();
  return estimates_[1].lacks_samples();
}

std::array<StepTimes, 2> StepProfile::totals() {
  const std::scoped_lock lock(mutex_);
  collect();
  return {estimates_[0].total(), estimates_[1].total()};
}

}  // namespace ferry::core
