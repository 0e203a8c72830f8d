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
constexpr size_t kMostPendingSteps = 32;
constexpr double kRareStepFactor = 10;  // Note [Rare steps]

// Their results have a value or a shape that the host must know.
constexpr std::array<std::string_view, 8> kWaitingOperators{"aten::_local_scalar_dense",
                                                            "aten::nonzero",
                                                            "aten::masked_select",
                                                            "aten::equal",
                                                            "aten::_unique2",
                                                            "aten::unique_dim",
                                                            "aten::unique_consecutive",
                                                            "aten::bincount"};
constexpr std::array<std::string_view, 4> kTransferScopes{"ferry::upload", "ferry::land", "ferry::download",
                                                          "ferry::peer"};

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
    if (std::ranges::count(kTransferScopes, name) > 0) own = &StepTimes::copies;
    if (name == "ferry::wait_for_weights") own = &StepTimes::weights;
  } else if (is_copy && inputs[0].toTensor().is_cpu() != inputs[1].toTensor().is_cpu()) {
    entered->explains = true;
    entered->waits = !inputs[2].toBool();
    entered->is_upload = inputs[1].toTensor().is_cpu();
    own = &StepTimes::copies;
    step_.times.plain_bytes += inputs[0].toTensor().numel() * inputs[0].toTensor().itemsize();
  } else {
    entered->explains = entered->waits = may_wait;
  }
  entered->is_on_device = nesting.operators == 0 && (device || entered->explains);
  entered->has_own_phase = own != nullptr;
  if (own != nullptr && open_phases_++ == 0) interrupted_ = phase_;
  const bool is_due = entered->is_on_device && !is_simulated_ && entered->began - phase_began_ > kBetweenMarks;
  if (own != nullptr || entered->waits || is_due) switch_to(own != nullptr ? own : phase_);
  if (entered->is_on_device) nesting.began = entered->began;
  nesting.operators += entered->is_on_device ? 1 : 0;
  nesting.explained += entered->explains ? 1 : 0;
  return entered;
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
  const bool has_computed = is_in_model && (is_simulated_ || (step_.times.steps > 0 && !stream_->query()));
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
  const bool is_marked = pending_.size() < (weight > 0 ? kMostPendingSteps : kMostPendingSteps / 2);
  const bool is_observed = is_marked && weight > 0;
  is_choosing_device_ |= is_warm_up;
  if (active_profile == this) is_observed || !used ? at::reenableCallback(callback_) : at::disableCallback(callback_);
  loop_thread_ = std::this_thread::get_id();
  is_simulated_ = is_simulated;
  lane_ = lane;
  step_ = {.times = {.steps = weight}, .is_warm_up = is_warm_up};
  stream_ = is_marked && lane != nullptr ? std::optional(lane->current_stream()) : std::nullopt;
  switch_to(&StepTimes::host);
}

void StepProfile::end_step(bool counts) {
  const std::scoped_lock lock(mutex_);
  if (counts) switch_to(&StepTimes::host);
  if (counts && stream_ && step_.marks.size() > 1) pending_.push_back(std::exchange(step_, {}));
  stream_.reset();
}

void StepProfile::set_in_source(bool is_inside) {
  const std::scoped_lock lock(mutex_);
  switch_to(is_inside ? &StepTimes::source : &StepTimes::host);
}

// Comparing with the step before keeps a run of long steps, such as a validation, from being rare.
bool StepProfile::Lengths::add_and_is_rare(double length) {
  const bool is_rare = count > 0 && length > kRareStepFactor * std::max(sum / count, last);
  sum += last = length;
  ++count;
  return is_rare;
}

void StepProfile::collect() {
  for (; !pending_.empty() && pending_.front().marks.back().event.has_passed(); pending_.pop_front()) {
    auto& [marks, times, is_warm_up, length] = pending_.front();
    StepTimes& totals = totals_[is_warm_up ? 0 : 1];
    for (size_t mark = 1; mark < marks.size(); ++mark) {
      const double seconds = marks[mark - 1].event.seconds_until(marks[mark].event);
      times.*marks[mark].phase += seconds;
      length += seconds;
    }
    if (!is_warm_up && lengths_.add_and_is_rare(length)) times.steps = 1;
    for (const Phase phase :
         {&StepTimes::source, &StepTimes::copies, &StepTimes::weights, &StepTimes::compute, &StepTimes::host}) {
      totals.*phase += times.*phase * static_cast<double>(times.steps);
    }
    totals.steps += times.steps;
    totals.plain_bytes += times.plain_bytes * times.steps;
  }
}

void StepProfile::forget() {
  const std::scoped_lock lock(mutex_);
  pending_.clear();
  totals_ = {};
  lengths_ = {};
}

std::array<StepTimes, 2> StepProfile::take() {
  const std::scoped_lock lock(mutex_);
  collect();
  return std::exchange(totals_, {});
}

}  // namespace ferry::core
