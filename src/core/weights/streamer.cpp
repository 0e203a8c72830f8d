#include "core/weights/streamer.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

#include "core/device/autograd_thread.h"
#include "core/transfer/plan.h"
#include "core/weights/backward.h"
#include "core/weights/operators.h"

namespace ferry::core {
namespace {

// A forward or a loan that the calling thread is inside of.
class OpenCall {
 public:
  OpenCall(const WeightStreamer* streamer, WeightLoan* loan, SavedCasts* casts, const NodeScope* nodes)
      : streamer(streamer), loan(loan), casts(casts), nodes(nodes) {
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

  // Both null unless the weight is lent to this thread.
  static std::pair<const OpenCall*, LentWeight*> find(const WeightStreamer* streamer, size_t weight) {
    for (const OpenCall* call : all()) {
      LentWeight* lent = call->streamer == streamer && call->loan != nullptr ? call->loan->find(weight) : nullptr;
      if (lent != nullptr) return {call, lent};
    }
    return {nullptr, nullptr};
  }

  const WeightStreamer* const streamer;
  WeightLoan* const loan;        // null for a forward
  SavedCasts* const casts;       // null unless a later backward may need casts
  const NodeScope* const nodes;  // null without grad mode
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

bool was_held(const WeightLoan& loan) { return std::ranges::any_of(loan.weights, &LentWeight::was_held); }

at::Tensor geometry_of(const at::Tensor& tensor) {
  at::Tensor like = at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  like.unsafeGetTensorImpl()->set_storage_offset(tensor.storage_offset());
  return like;
}

// Whether `result` is a new, ordinary tensor that `source` alone decides.
bool is_repeatable_cast(const at::Tensor& source, const at::Tensor& result) {
  return result.use_count() == 1 && result.device() == source.device() && !result.is_inference() &&
         result.has_storage() && result.storage().use_count() == 1 && result.storage_offset() == 0 &&
         is_plain_data(result) && is_plain_data(source) && !source.is_conj() && !source.is_neg();
}

}  // namespace

WeightStreamer::WeightStreamer(c10::Device device, StoreSpec spec) : scheduler(device, std::move(spec)) {
  observe_operators();
}

void WeightStreamer::run_forward(bool whole, c10::function_ref<void()> body) {
  const OpenCall call(this, nullptr, nullptr, nullptr);
  if (is_in_backward()) return body();  // checkpointing repeats a part of the forward
  scheduler.begin_forward();
  run_and_finish(body, [&](bool returned) { scheduler.end_forward(whole && returned); });
}

bool WeightStreamer::is_running() const {
  return std::ranges::any_of(OpenCall::all(),
                             [&](const OpenCall* call) { return call->streamer == this && !call->loan; });
}

Pass WeightStreamer::current_pass() const {
  if (is_in_backward()) return Pass::Backward;
  return is_running() ? Pass::Forward : Pass::None;
}

void WeightStreamer::with_piece(std::span<const size_t> units, Rows rows, bool last,
                                c10::function_ref<void(const std::vector<at::Tensor>&)> body) {
  const Pass pass = current_pass();
  note_backward(scheduler.device);
  WeightLoan loan;
  loan.wanted = {std::move(rows), /*is_piece=*/true};
  scheduler.lend(units, pass, loan);
  run_and_finish([&] { body(loan.pieces); },
                 [&](bool) { scheduler.give_back(std::move(loan), {.run_ahead = last && pass != Pass::None}); });
}

void WeightStreamer::with_weights(std::span<const size_t> units, const std::optional<Rows>& rows,
                                  c10::function_ref<void()> body, Replaced& replaced) {
  std::vector<size_t> missing;
  std::ranges::copy_if(units, std::back_inserter(missing), [&](size_t unit) { return !has_lent({&unit, 1}); });
  const Pass pass = current_pass();
  note_backward(scheduler.device);

  close_loans_between_nodes();

  WeightLoan loan;
  loan.wanted = {rows};
  scheduler.lend(missing, pass, loan);
  std::shared_ptr<SavedCasts> casts;
  bool run_ahead = false;
  bool made_nodes = false;
  const auto borrow = [&] {
    std::optional<NodeScope> nodes;
    // Without a record, a call that turns grad mode on by itself has its windows leave, unless an earlier graph has
    // them.
    if (c10::GradMode::is_enabled() || was_held(loan)) {
      // What is recomputed for the node that is running is about to be used.
      if (pass != Pass::Backward || !loan.joins_another) casts = std::make_shared<SavedCasts>();
      nodes.emplace(
          std::make_shared<CallRecord>(CallRecord{weak_from_this(), missing, rows, casts, NodeScope::current()}));
    }
    const OpenCall call(this, &loan, casts.get(), nodes ? &*nodes : nullptr);
    run_and_finish(body, [&](bool) { made_nodes = nodes && nodes->has_nodes(); });
    run_ahead = pass != Pass::None;
  };
  const auto settle = [&](bool) {
    if (casts) {
      const auto revision_of = [&](size_t weight) {
        const LentWeight* lent = loan.find(weight);
        return made_nodes && !lent->is_changed() ? std::optional(lent->revision) : std::nullopt;
      };
      casts->close(revision_of, shared_from_this());
      if (pass == Pass::Backward) {
        const std::scoped_lock lock(recomputed_mutex_);
        std::erase_if(recomputed_, [](const auto& entry) { return entry.second.expired(); });
        recomputed_.emplace_back(missing, casts);
      }
    }
    write_back(loan, replaced);
  };
  run_and_finish([&] { run_and_finish(borrow, settle); },
                 [&](bool) { scheduler.give_back(std::move(loan), {run_ahead, made_nodes, shared_from_this()}); });
}

// Every changed slot is dropped first, so that after an error no slot differs from the store.
void WeightStreamer::write_back(WeightLoan& loan, Replaced& replaced) {
  std::vector<LentWeight*> changed;
  for (LentWeight& weight : loan.weights) {
    if (weight.is_changed()) changed.push_back(&weight);
  }
  for (LentWeight* weight : changed) {
    scheduler.invalidate(weight->unit);
    weight->finish_change();
  }
  for (const LentWeight* weight : changed) {
    const EngineOperatorsGuard unseen;
    const c10::OptionalStreamGuard guard(loan.stream);
    TORCH_CHECK(weight->values().sizes() == weight->like.sizes(),
                "An offloaded weight cannot change its shape inside a forward. Its earlier values were kept.");
    TORCH_CHECK(!loan.lacks_rows(weight->unit),
                "A call that got only the experts that it routes to cannot change their weights. The earlier values "
                "were kept.");
    const at::Tensor values = weight->values().detach().cpu();
    if (weight->has_other_data()) {
      scheduler.replace(weight->index, values);
      replaced.emplace_back(weight->index, values.scalar_type());
    } else {
      scheduler.write(weight->index, values, /*from_its_window=*/true);
    }
  }
}

std::optional<Rows> WeightStreamer::rows_of(const at::Tensor& ids) const {
  if (!is_plain_data(ids) || ids.is_meta() || !at::isIntegralType(ids.scalar_type(), /*includeBool=*/false)) return {};
  TORCH_CHECK(scheduler.lane == nullptr || !scheduler.lane->is_capturing(), kCapturedModel);
  const EngineOperatorsGuard unseen;
  const at::Tensor on_host = ids.cpu().to(at::kLong).contiguous();
  const std::span values(on_host.const_data_ptr<int64_t>(), on_host.numel());
  if (std::ranges::any_of(values, [](int64_t id) { return id < 0; })) return {};
  Rows rows(values.begin(), values.end());
  std::ranges::sort(rows);
  rows.erase(std::ranges::unique(rows).begin(), rows.end());
  return rows;
}

bool WeightStreamer::has_lent(std::span<const size_t> units) const {
  return std::ranges::all_of(units, [&](size_t unit) {
    return std::ranges::any_of(OpenCall::all(), [&](const OpenCall* call) {
      return call->streamer == this && call->loan &&
             std::ranges::any_of(call->loan->slots, [&](const SlotTable::Slot& slot) { return slot->unit == unit; });
    });
  });
}

at::Tensor WeightStreamer::lent(size_t weight, bool for_writing) const {
  const auto [call, lent] = OpenCall::find(this, weight);
  TORCH_INTERNAL_ASSERT(lent != nullptr);
  at::Tensor tensor = lent->tensor(call->casts);
  if (for_writing) lent->note_write();
  return tensor;
}

bool WeightStreamer::will_close_windows() {
  const auto& calls = OpenCall::all();
  return !calls.empty() && calls.back()->nodes != nullptr &&
         (calls.back()->nodes->has_nodes() || was_held(*calls.back()->loan));
}

at::Tensor WeightStreamer::note_cast(const at::Tensor& source, at::Tensor result) {
  if (OpenCall::all().empty() || EngineOperatorsGuard::is_active()) return result;
  const Window* window = Window::of(source);
  if (window == nullptr || window->is_written() || !is_repeatable_cast(source, result)) return result;
  for (const OpenCall* call : OpenCall::all()) {
    const LentWeight* lent = call->casts != nullptr ? call->loan->find(window->weight) : nullptr;
    if (lent == nullptr || (window != lent->window.get() && !call->casts->has(*window))) continue;
    if (!call->streamer->scheduler.is_current_stream(call->loan->stream)) break;
    CastRecipe recipe = window->recipe ? *window->recipe : CastRecipe{lent->like.scalar_type(), {}};
    recipe.steps.push_back({geometry_of(source), geometry_of(result)});
    return call->casts->add(result, window->weight, std::move(recipe));
  }
  return result;
}

at::Tensor WeightStreamer::read(size_t weight) {
  const LentWeight* lent = OpenCall::find(this, weight).second;
  const EngineOperatorsGuard unseen;
  return lent != nullptr && lent->is_changed() ? lent->values().detach().cpu() : scheduler.read(weight);
}

void WeightStreamer::write(size_t weight, const at::Tensor& values) {
  close_loans_between_nodes();
  const EngineOperatorsGuard unseen;
  if (OpenCall::find(this, weight).second == nullptr) return scheduler.write(weight, values);
  lent(weight, /*for_writing=*/true).variable_data().copy_(values);
}

void WeightStreamer::replace(size_t weight, const at::Tensor& values) {
  close_loans_between_nodes();
  const EngineOperatorsGuard unseen;
  if (OpenCall::find(this, weight).second == nullptr) return scheduler.replace(weight, values);
  lent(weight).set_data(values.to(scheduler.device, values.scalar_type(), /*non_blocking=*/false, /*copy=*/true));
}

void WeightStreamer::cast(size_t weight, at::ScalarType dtype) {
  const EngineOperatorsGuard unseen;
  const auto [call, lent] = OpenCall::find(this, weight);
  if (lent != nullptr && lent->is_changed()) return replace(weight, lent->values().detach().to(dtype));
  Casts casts = scheduler.cast(weight, dtype);
  if (lent != nullptr) lent->recast(std::move(casts), call->casts);
}

std::vector<std::shared_ptr<SavedCasts>> WeightStreamer::recomputed_casts(std::span<const size_t> units) {
  std::vector<std::shared_ptr<SavedCasts>> found;
  const std::scoped_lock lock(recomputed_mutex_);
  for (const auto& [of_units, casts] : recomputed_) {
    if (auto alive = std::ranges::equal(of_units, units) ? casts.lock() : nullptr) found.push_back(std::move(alive));
  }
  return found;
}

BackwardLoan::BackwardLoan(std::shared_ptr<WeightStreamer> streamer, std::span<const size_t> units,
                           const std::optional<Rows>& rows, std::shared_ptr<SavedCasts> casts)
    : streamer_(std::move(streamer)) {
  WeightScheduler& scheduler = streamer_->scheduler;
  note_backward(scheduler.device);
  loan_.wanted = {rows};
  scheduler.lend(units, Pass::Backward, loan_);
  try {
    std::vector<std::shared_ptr<SavedCasts>> all = streamer_->recomputed_casts(units);
    if (casts) all.push_back(std::move(casts));
    const EngineOperatorsGuard unseen;
    const auto stored = [&](size_t weight) {
      const LentWeight& lent = *loan_.find(weight);
      return std::pair(lent.stored(), lent.revision);
    };
    casts_.reserve(all.size());
    for (std::shared_ptr<SavedCasts>& one : all) {
      if (one->show(scheduler.lane, stored)) casts_.push_back(std::move(one));
    }
  } catch (...) {
    close();
    throw;
  }
}

BackwardLoan::~BackwardLoan() {
  try {
    close();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): another error is on its way
  }
}

bool BackwardLoan::is_usable() const {
  const auto is_overwritten = [](const SlotTable::Slot& slot) { return slot->is_overwritten.load(); };
  return streamer_->scheduler.is_current_stream(loan_.stream) && std::ranges::none_of(loan_.slots, is_overwritten);
}

void BackwardLoan::close() {
  const std::shared_ptr<WeightStreamer> streamer = std::move(streamer_);
  if (!streamer) return;
  for (const std::shared_ptr<SavedCasts>& casts : std::exchange(casts_, {})) casts->hide();
  WeightStreamer::Replaced none;
  run_and_finish([&] { streamer->write_back(loan_, none); },
                 [&](bool) {
                   streamer->scheduler.give_back(std::move(loan_), {/*run_ahead=*/true, /*made_nodes=*/true, streamer});
                 });
}

}  // namespace ferry::core
