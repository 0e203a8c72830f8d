#include "core/weights/streamer.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>

namespace ferry::core {
namespace {

// A forward or a loan that the calling thread is inside of.
class OpenCall {
 public:
  OpenCall(const WeightStreamer* streamer, WeightLoan* loan, bool exposed)
      : streamer(streamer), loan(loan), exposed(exposed) {
    all().push_back(this);
  }
  OpenCall(const OpenCall&) = delete;
  OpenCall& operator=(const OpenCall&) = delete;
  ~OpenCall() { std::erase(all(), this); }

  // Outermost first.
  static std::vector<const OpenCall*>& all() {
    thread_local std::vector<const OpenCall*> calls;
    return calls;
  }

  const WeightStreamer* const streamer;
  WeightLoan* const loan;  // null for a forward
  const bool exposed;
};

// Runs `body` and then `finish(whether body returned)`, which may throw too.
void run_and_finish(c10::function_ref<void()> body, c10::function_ref<void(bool)> finish) {
  try {
    body();
  } catch (...) {
    finish(false);
    throw;
  }
  finish(true);
}

}  // namespace

void WeightStreamer::run_forward(bool whole, c10::function_ref<void()> body) {
  const OpenCall call(this, nullptr, false);
  if (is_in_backward()) return body();  // checkpointing repeats a part of the forward
  scheduler.begin_forward();
  run_and_finish(body, [&](bool returned) { scheduler.end_forward(whole && returned); });
}

bool WeightStreamer::is_running() const {
  return std::ranges::any_of(OpenCall::all(),
                             [&](const OpenCall* call) { return call->streamer == this && !call->loan; });
}

void WeightStreamer::with_weights(std::span<const size_t> units, bool exposed,
                                  c10::function_ref<void(WeightLoan&)> body) {
  std::vector<size_t> missing;
  std::ranges::copy_if(units, std::back_inserter(missing), [&](size_t unit) { return !has_lent({&unit, 1}); });
  Pass pass = is_running() ? Pass::Forward : Pass::None;
  if (is_in_backward()) pass = Pass::Backward;

  WeightLoan loan;
  scheduler.lend(missing, pass, loan);
  bool run_ahead = false;
  const auto borrow = [&] {
    const OpenCall call(this, &loan, exposed);
    body(loan);
    run_ahead = pass != Pass::None;
  };
  run_and_finish([&] { run_and_finish(borrow, [&](bool) { write_back(loan, exposed); }); },
                 [&](bool) { scheduler.give_back(std::move(loan), run_ahead); });
}

// Every changed slot is dropped first, so that after an error no slot differs from the store.
void WeightStreamer::write_back(WeightLoan& loan, bool exposed) {
  for (const LoanedWeight& weight : loan.weights) {
    if (weight.is_changed()) scheduler.invalidate(weight.unit);
  }
  for (LoanedWeight& weight : loan.weights) {
    if (!weight.is_changed()) continue;
    if (exposed) weight.count_write();  // torch has counted those that went through a placeholder
    const at::Tensor values = weight.tensor().detach().cpu();
    weight.has_other_data() ? scheduler.replace(weight.index, values) : scheduler.write(weight.index, values);
  }
}

bool WeightStreamer::has_lent(std::span<const size_t> units) const {
  return std::ranges::all_of(units, [&](size_t unit) {
    return std::ranges::any_of(OpenCall::all(), [&](const OpenCall* call) {
      return call->streamer == this && call->loan &&
             std::ranges::count(call->loan->weights, unit, &LoanedWeight::unit) > 0;
    });
  });
}

LoanedWeight* WeightStreamer::find(size_t weight, bool exposed_only) const {
  for (const OpenCall* call : OpenCall::all()) {
    if (call->streamer != this || call->loan == nullptr || (exposed_only && !call->exposed)) continue;
    const auto found = std::ranges::find(call->loan->weights, weight, &LoanedWeight::index);
    if (found != call->loan->weights.end()) return &*found;
  }
  return nullptr;
}

bool WeightStreamer::is_view(const at::Tensor& tensor) const {
  const auto& calls = OpenCall::all();
  return !calls.empty() && calls.back()->loan != nullptr && calls.back()->loan->holds(tensor);
}

at::Tensor WeightStreamer::read(size_t weight) {
  LoanedWeight* lent = find(weight);
  return lent != nullptr && lent->is_changed() ? lent->tensor().detach().cpu() : scheduler.read(weight);
}

void WeightStreamer::write(size_t weight, const at::Tensor& values) {
  LoanedWeight* lent = find(weight);
  if (lent == nullptr) return scheduler.write(weight, values);
  lent->tensor().unsafeGetTensorImpl()->bump_version();  // inside a dispatch, `copy_` does not
  lent->tensor().detach().copy_(values);
}

void WeightStreamer::replace(size_t weight, const at::Tensor& values) {
  LoanedWeight* lent = find(weight);
  if (lent == nullptr) return scheduler.replace(weight, values);
  const c10::InferenceMode versioned(false);
  lent->tensor().set_data(values.to(scheduler.device, values.scalar_type(), /*non_blocking=*/false, /*copy=*/true));
}

void WeightStreamer::cast(size_t weight, at::ScalarType dtype) {
  LoanedWeight* lent = find(weight);
  if (lent != nullptr && lent->is_changed()) return replace(weight, lent->tensor().detach().to(dtype));
  Casts casts = scheduler.cast(weight, dtype, /*is_lent=*/lent != nullptr);
  if (lent != nullptr) lent->recast(std::move(casts));
}

}  // namespace ferry::core
