#include "core/weights/scheduler.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "core/device/record_stream.h"
#include "core/runtime/profiler_scope.h"

namespace ferry::core {
namespace {

// The thread that holds the slots may itself be waiting for this one, so the wait for them has a limit.
constexpr std::chrono::seconds kPatienceWithBorrowers{5};
constexpr std::chrono::microseconds kPatienceAtRelease{20'000};
constexpr const char* kClosedPiece =
    "This views a piece of an offloaded weight, which has memory only during its call.";

bool is_ready(const std::shared_future<void>& load) {
  return !load.valid() || load.wait_for(Clock::duration::zero()) == std::future_status::ready;
}

// Waits without the lock, and holds it again afterwards, also after Ctrl-C.
void wait_until_queued(std::unique_lock<std::mutex>& lock, const std::shared_future<void>& load) {
  if (is_ready(load)) return;
  lock.unlock();
  const auto relock = c10::make_scope_exit([&] { lock.lock(); });
  wait_interruptibly([&](Clock::time_point until) { return load.wait_until(until) == std::future_status::ready; });
}

}  // namespace

WeightScheduler::WeightScheduler(c10::Device device, StoreSpec spec)
    : device(device),
      lane(spec.units.empty() ? nullptr : Lane::find(device)),
      store_(std::make_shared<WeightStore>(lane, std::move(spec))),
      uploader_(lane == nullptr ? nullptr : std::make_shared<UnitUploader>(*lane, store_)),
      windows_(device, lane, *store_),
      order_(2 * store_->unit_count()),
      revisions_(store_->unit_count(), 0) {
  for (size_t unit = 0; unit < store_->unit_count(); ++unit) {
    may_load_ahead_.push_back(store_->unit(unit).access != Access::Lookup);
    if (is_routed(unit) && store_->unit(unit).cache == first_of_cache_.size()) first_of_cache_.push_back(unit);
  }
}

WeightScheduler::~WeightScheduler() {
  for (SlotTable& table : tables_) table.clear();
  if (!uploader_) return;
  uploader_->stop();
  try {
    release_host_memory();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the slabs then stay in torch's cache
  }
}

// Torch would cache the slabs. It can unpin them only once their copies have ended, which may be behind compute.
void WeightScheduler::release_host_memory() {
  if (is_exiting() || !is_ready(uploader_->latest()) || lane->is_capturing()) return;
  const auto end = std::make_shared<Event>();
  end->record(*lane, lane->weight_stream);
  const auto deadline = Clock::now() + kPatienceAtRelease;
  while (!end->query() && Clock::now() < deadline) std::this_thread::sleep_for(kPatienceAtRelease / 100);
  if (end->query()) return store_->discard_before(store_->unit_count());
  lane->reclaimer->submit([end, store = store_] {
    try {
      end->synchronize();
      store->discard_before(store->unit_count());
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): as above
    }
  });
}

WeightScheduler::Lock WeightScheduler::lock() {
  if (lane != nullptr) fork_guard.require_own_process("This offloaded model");
  return Lock(mutex_);
}

// Note [Whose pool]: the weight stream writes this memory, and each loan records its own stream on it.
Arena WeightScheduler::allocate_slots(size_t bytes, bool for_experts) const {
  const c10::StreamGuard guard(lane->weight_stream);
  Arena memory = make_arena(lane, allocate_device(*lane, bytes));
  if (for_experts && bytes > 0) {
    // A module may multiply the experts that it has not asked for by zero, which a stray NaN would survive.
    const c10::InferenceMode raw;
    flat_alias({*memory, lane->keys}, bytes).zero_();
  }
  return memory;
}

size_t WeightScheduler::open(const SlotSizes& sizes) {
  if (uploader_) uploader_->start();
  const Lock held = lock();
  sizes_ = sizes;
  const size_t cache_bytes = RowSender::bytes_for(*store_, sizes.cached_experts);
  if (lane != nullptr) {
    std::vector<SlotTable> tables;
    tables.emplace_back(allocate_slots(sizes.dense_bytes / kAlignment * kAlignment));
    tables.emplace_back(allocate_slots(sizes.expert_bytes / kAlignment * kAlignment, /*for_experts=*/true));
    uploader_->set_caches(sizes.cached_experts, allocate_slots(cache_bytes));
    tables_ = std::move(tables);
  }
  is_open_ = true;
  return sizes.dense_bytes + sizes.expert_bytes + cache_bytes;
}

void WeightScheduler::close() {
  Lock held = lock();
  // A backward that has failed ends its loan a moment after it has raised.
  released_.wait_for(held, std::chrono::seconds(1), [this] { return borrowers_.empty(); });
  for (SlotTable& table : tables_) table.clear();
  wait_for_loads(held);
  TORCH_CHECK(borrowers_.empty(), "An offloaded model cannot be restored while it is running.");
  shared_units_.clear();
  is_open_ = false;
  for (size_t unit = 0; unit < store_->unit_count(); ++unit) windows_.explain(unit, kRestoredModel);
  if (tables_.empty()) return;
  uploader_->stop();
  uploader_->drop_caches();
  tables_.clear();
}

void WeightScheduler::discard_before(size_t unit) {
  const Lock held = lock();
  TORCH_CHECK(tables_.empty(), "The scheduler is still open.");
  store_->discard_before(unit);
}

// Afterwards nothing reads the store until the lock is released.
void WeightScheduler::wait_for_loads(Lock& lock) {
  while (!tables_.empty() && !is_ready(uploader_->latest())) wait_until_queued(lock, uploader_->latest());
  if (!tables_.empty()) uploader_->wait_for_loads();
}

void WeightScheduler::lend(std::span<const size_t> units, Pass pass, WeightLoan& loan) {
  for (const size_t unit : units) TORCH_CHECK_INDEX(unit < store_->unit_count(), "There is no unit ", unit, ".");
  const EngineOperatorsGuard unseen;
  Lock held = lock();
  TORCH_CHECK(lane == nullptr || !lane->is_capturing(), kCapturedModel);
  if (pass == Pass::None) fold_unshared(held);
  refresh_shared(held, units, pass, loan);
  if (!loan.wanted.is_piece) {
    if (pass != Pass::Backward) wait_for_outdated(held, units, loan);
    refuse_overwritten(units);
  }
  if (lane != nullptr) loan.stream = lane->current_stream();
  try {
    std::optional<ProfilerScope> waiting;
    if (!units.empty()) waiting.emplace("ferry::wait_for_weights");
    do {
      borrow(held, units, pass, loan);
    } while (lane != nullptr && !await_loads(held, loan));
    loan.was_handed_out = true;
    for (const SlotTable::Slot& slot : loan.slots) {
      if (loan.stream) {
        slot->load->arrived.block(*loan.stream);
        record_stream(*lane, *slot->memory, *loan.stream);
      }
      loan.wanted.is_piece ? hand_out_piece(*slot, loan) : hand_out(slot, loan);
    }
    for (const SlotTable::Slot& slot : loan.slots) {
      add_missing_rows(held, *slot, selection_of(slot->unit, loan));
      if (slot->contents.rows) loan.partial_units.push_back(slot->unit);
    }
    waiting.reset();
    if (pass != Pass::None && lane != nullptr) {
      observe(units, pass, loan);
      if (!loan.wanted.is_piece) load_ahead();  // or the next piece would displace what that loads
    }
  } catch (...) {
    loan.weights.clear();
    release(loan, {.made_nodes = true});
    throw;
  }
}

// Without a lane, a loan that is no piece is a plain copy of the whole unit.
RowSelection WeightScheduler::selection_of(size_t unit, const WeightLoan& loan) const {
  if (!loan.wanted.is_piece && (lane == nullptr || !is_routed(unit))) return {};
  if (const std::optional<Rows>& rows = loan.wanted.rows; rows && !rows->empty()) {
    TORCH_CHECK_INDEX(rows->back() < store_->unit(unit).rows, "There is no row ", rows->back(), ".");
  }
  return loan.wanted;
}

void WeightScheduler::hand_out(const SlotTable::Slot& slot, WeightLoan& loan) {
  loan.joins_another |= windows_.slot_of(slot->unit) != nullptr;
  const std::vector<SlotWeight>& weights = windows_.add_loan(slot, loan.borrower);
  ++loan.shown_slots;
  slot->was_lent = true;
  loan.weights.reserve(loan.weights.size() + weights.size());
  for (const SlotWeight& weight : weights) loan.weights.emplace_back(weight, windows_.window_of(weight));
}

void WeightScheduler::hand_out_piece(const WeightSlot& slot, WeightLoan& loan) const {
  const Rows& rows = loan.wanted.rows.value();  // NOLINT(bugprone-unchecked-optional-access): a piece has rows
  size_t offset = slot.offset;
  for (const WeightStore::Weight& weight : store_->weights_of(slot.unit)) {
    if (lane == nullptr) {
      loan.pieces.push_back(apply_casts(store_->read_rows(weight.index, rows).to(device), weight.casts));
      continue;
    }
    const at::Tensor like = store_->like_rows(weight.index, rows.size());
    const auto window = c10::make_intrusive<Window>(weight.index, like.nbytes(), device, 0);
    window->show(*slot.memory, std::exchange(offset, offset + align_up(like.nbytes())));
    loan.pieces.push_back(apply_casts(window->tensor(like, like.scalar_type(), lane->keys), weight.casts));
  }
}

// The slot was loaded for an earlier call, which was routed to other experts. A kernel of that call may still be
// reading all of it, as a cast does.
void WeightScheduler::add_missing_rows(Lock& lock, WeightSlot& slot, const RowSelection& wanted) {
  if (!slot.contents.rows || slot.has(wanted.rows)) return;
  Rows all = wanted.rows.value_or(Rows(store_->unit(slot.unit).rows));
  if (!wanted.rows) std::iota(all.begin(), all.end(), 0);
  Rows missing;
  std::ranges::set_difference(all, *slot.contents.rows, std::back_inserter(missing));
  const auto load = std::make_shared<UnitLoad>();
  load->unit = slot.unit;
  load->selection = {missing};
  load->memory = slot.memory;
  load->offset = slot.offset;
  for (const auto& [stream, read] : slot.last_reads) read.block(lane->weight_stream);
  submit(load);
  wait_until_queued(lock, load->queued);
  if (load->error) std::rethrow_exception(std::exchange(load->error, nullptr));
  load->arrived.block(lane->current_stream());
  // A later borrower waits for the slot's load alone, so that must cover another thread's addition too.
  slot.load->arrived.record(*lane, lane->weight_stream);
  if (!slot.contents.rows) return;
  all.clear();
  std::ranges::set_union(missing, *slot.contents.rows, std::back_inserter(all));
  slot.contents = all.size() < store_->unit(slot.unit).rows ? RowSelection{all} : RowSelection{};
}

std::optional<size_t> WeightScheduler::rows_per_piece(std::span<const size_t> units) {
  const Lock held = lock();
  size_t whole = 0;
  size_t row = 0;
  for (const size_t unit : units) {
    whole += store_->bytes_of(unit);
    row += store_->bytes_of(unit, 1);
  }
  const bool is_dense = !units.empty() && !is_routed(units[0]);
  const size_t capacity = is_dense ? sizes_.dense_bytes : sizes_.expert_bytes;
  const size_t taken = is_dense && !tables_.empty() ? tables_[0].borrowed_beside(units) : 0;  // as by a matrix's bias
  if (whole + taken <= capacity) return std::nullopt;
  return std::max(size_t{1}, capacity / 2 / row);
}

// All loans of a unit share one slot. So new values, or other experts, are lent after the other threads have left it.
void WeightScheduler::wait_for_outdated(Lock& lock, std::span<const size_t> units, const WeightLoan& loan) {
  const auto is_in_the_way = [&](size_t unit) {
    const SlotTable::Slot& slot = windows_.slot_of(unit);
    return slot && !(slot->valid && slot->has(loan.wanted.rows)) && !windows_.is_shown_to(unit, loan.borrower);
  };
  released_.wait_for(lock, kPatienceWithBorrowers, [&] { return std::ranges::none_of(units, is_in_the_way); });
}

void WeightScheduler::refuse_overwritten(std::span<const size_t> units) const {
  for (const size_t unit : units) {
    const SlotTable::Slot& slot = windows_.slot_of(unit);
    TORCH_CHECK(
        !slot || !slot->is_overwritten, "'", store_->weights_of(unit)[0].name,
        "' or a weight beside it has been changed while its block is still running, in a backward or on another "
        "thread. Change it before or after that.");
  }
}

// A backward may borrow a unit several times in a row, as to recompute it. Those loans count as one call, which lasts
// until the next unit's. So do a layer's routed experts, and the pieces of a matrix.
void WeightScheduler::observe(std::span<const size_t> units, Pass pass, const WeightLoan& loan) {
  std::vector<size_t> calls(units.begin(), units.end());
  const bool has_experts = std::ranges::any_of(units, [&](size_t unit) { return is_routed(unit); });
  if (has_experts) expects_all_experts_ = !loan.wanted.rows;
  if (loan.wanted.rows && !calls.empty()) {
    calls = {is_routed(units[0]) ? first_of_cache_[store_->unit(units[0]).cache] : units[0]};
    if (std::exchange(last_in_rows_, calls[0]) == calls[0]) return;
  } else if (!calls.empty()) {
    last_in_rows_.reset();
  }
  for (const size_t unit : calls) may_load_ahead_[unit] = true;
  if (pass == Pass::Forward) {
    in_backward_.clear();
    for (const size_t unit : calls) order_.observe(unit);
    return;
  }
  has_seen_backward_ = true;
  const auto is_current = [&](size_t unit) { return std::ranges::find(in_backward_, unit) != in_backward_.end(); };
  if (std::ranges::all_of(calls, is_current)) return;
  // Experts run inside a dense block, which stays current.
  std::erase_if(in_backward_, [&](size_t unit) { return !has_experts || is_routed(unit); });
  in_backward_.insert(in_backward_.end(), calls.begin(), calls.end());
  for (const size_t unit : calls) order_.observe(mirrored(unit));
}

// A backward does not wait for other loans, since one of them may belong to the thread that waits for it.
void WeightScheduler::borrow(Lock& lock, std::span<const size_t> units, Pass pass, WeightLoan& loan) {
  if (try_borrow(units, /*may_overflow=*/false, loan)) return;
  if (pass != Pass::Backward && std::ranges::find(borrowers_, loan.borrower) == borrowers_.end()) {
    const auto borrowed = [&] { return try_borrow(units, /*may_overflow=*/false, loan) || borrowers_.empty(); };
    released_.wait_for(lock, kPatienceWithBorrowers, borrowed);
    if (!loan.slots.empty()) return;
  }
  for (const size_t unit : units) table_of(unit).clear();  // the free memory may be fragmented
  try_borrow(units, /*may_overflow=*/true, loan);
}

bool WeightScheduler::try_borrow(std::span<const size_t> units, bool may_overflow, WeightLoan& loan) {
  TORCH_CHECK(is_open_, kRestoredModel);
  const auto wanted = [&](size_t unit) { return std::ranges::find(units, unit) != units.end(); };
  std::vector<SlotTable::Slot> slots;
  const auto give_up = c10::make_scope_exit([&] {
    for (const SlotTable::Slot& slot : slots) --slot->borrowers;
  });
  slots.reserve(units.size());
  for (const size_t unit : units) {
    const RowSelection selection = selection_of(unit, loan);
    SlotTable::Slot slot = selection.is_piece ? nullptr : windows_.slot_of(unit);
    if (!slot && tables_.empty()) slot = SlotTable::standalone(unit, nullptr);
    if (!slot && !selection.is_piece) slot = table_of(unit).find(unit);
    if (!slot) {
      const bool has_rows = selection.is_piece && selection.rows;
      const size_t bytes = has_rows ? store_->bytes_of(unit, selection.rows->size()) : store_->bytes_of(unit);
      slot = table_of(unit).claim(unit, bytes, wanted);
      if (!slot && !may_overflow) return false;
      if (!slot) slot = SlotTable::standalone(unit, allocate_slots(bytes, is_routed(unit)));
      start_load(*slot, selection);
    }
    ++slot->borrowers;
    slots.push_back(std::move(slot));
  }
  if (slots.empty()) return true;
  borrowers_.push_back(loan.borrower);
  loan.slots = std::exchange(slots, {});
  return true;
}

// Waits until the loan's copies are queued. Releases the loan and returns false if a load has to be tried again.
bool WeightScheduler::await_loads(Lock& lock, WeightLoan& loan) {
  const uint64_t generation = generation_;
  for (const SlotTable::Slot& slot : loan.slots) wait_until_queued(lock, slot->load->queued);
  for (const SlotTable::Slot& slot : loan.slots) {
    const SlotTable::Slot& shown = windows_.slot_of(slot->unit);
    if (shown && !loan.wanted.is_piece ? shown == slot : slot->valid && !slot->load->error) continue;
    SlotTable::invalidate(*slot);
    // The last borrower takes the error out, or its traceback would hide a cycle from Python's garbage collector.
    if (slot->load->error && slot->generation >= generation) {
      std::rethrow_exception(slot->borrowers == 1 ? std::exchange(slot->load->error, nullptr) : slot->load->error);
    }
    release(loan);
    return false;
  }
  return true;
}

// If no event can be recorded, the host waits instead.
void WeightScheduler::mark_read(const WeightLoan& loan) {
  if (!loan.stream || !loan.was_handed_out) return;
  try {
    for (const SlotTable::Slot& slot : loan.slots) slot->mark_read(*lane, *loan.stream);
  } catch (const std::exception&) {
    loan.stream->synchronize();
  }
}

void WeightScheduler::release(WeightLoan& loan, const LoanEnd& end) {
  if (loan.slots.empty()) return;
  std::exception_ptr error;
  const auto attempt = [&error](c10::function_ref<void()> step) {
    try {
      step();
    } catch (const std::exception&) {
      error = std::current_exception();
    }
  };
  for (const SlotTable::Slot& slot : std::span(loan.slots).first(loan.shown_slots)) {
    attempt([&] { windows_.remove_loan(slot->unit, loan.borrower, loan.stream, end.made_nodes, end.owner); });
    if (!tables_.empty()) table_of(slot->unit).touch(*slot);
  }
  for (const at::Tensor& piece : std::exchange(loan.pieces, {})) {
    if (Window* window = Window::of(piece)) window->close(kClosedPiece);
  }
  attempt([&] { mark_read(loan); });
  for (const SlotTable::Slot& slot : std::exchange(loan.slots, {})) --slot->borrowers;
  loan.shown_slots = 0;
  loan.was_handed_out = false;
  borrowers_.erase(std::ranges::find(borrowers_, loan.borrower));
  released_.notify_all();
  if (error) std::rethrow_exception(error);
}

void WeightScheduler::give_back(WeightLoan loan, const LoanEnd& end) {
  loan.weights.clear();
  if (loan.slots.empty()) return;
  const EngineOperatorsGuard unseen;
  const Lock held = lock();
  release(loan, end);
  if (end.run_ahead && !tables_.empty()) load_ahead();
}

void WeightScheduler::explain(std::span<const size_t> units, const std::string& reason) {
  const Lock held = lock();
  for (const size_t unit : units) windows_.explain(unit, reason);
}

void WeightScheduler::begin_forward() {
  const bool has_grad_mode = c10::GradMode::is_enabled();
  const EngineOperatorsGuard unseen;
  Lock held = lock();
  ++generation_;
  fold_unshared(held);
  // A loan checks only the experts that it routes to. If a later loan found an earlier write to another expert,
  // autograd would take the weight for changed since this forward. So all experts are checked now.
  for (size_t unit = 0; has_grad_mode && !copies_.empty() && unit < store_->unit_count(); ++unit) {
    if (!is_routed(unit)) continue;
    for (const WeightStore::Weight& one : store_->weights_of(unit)) write_changed_copy(held, one.index);
  }
}

void WeightScheduler::end_forward(bool whole) {
  const bool has_grad_mode = c10::GradMode::is_enabled();
  const EngineOperatorsGuard unseen;
  const Lock held = lock();
  const bool expects_backward = has_seen_backward_ && has_grad_mode;
  order_.end_forward(whole && !expects_backward);
  last_in_rows_.reset();
  ++forwards_;
  if (whole && !tables_.empty() && !lane->is_capturing()) {
    // Which blocks outlast a forward in a corner of the slots is chance, and could make a larger budget move more.
    if (has_loaded_dense_ && !has_seen_backward_) tables_[0].invalidate_used();
    load_ahead();
    has_loaded_dense_ = false;
  }
  ++generation_;
}

// Units whose state dicts are gone are loaded straight from the slabs again.
void WeightScheduler::fold_unshared(Lock& lock) {
  const auto is_shared = [&](size_t unit) { return store_->is_shared(unit); };
  if (std::ranges::all_of(shared_units_, is_shared)) return;
  wait_for_loads(lock);
  std::erase_if(shared_units_, [&](size_t unit) {
    if (is_shared(unit)) return false;
    drop_slot_of(unit);
    store_->fold(unit);
    return true;
  });
}

void WeightScheduler::submit(const std::shared_ptr<UnitLoad>& load) {
  load->through_staging = shared_units_.contains(load->unit);
  load->revision = revisions_[load->unit];
  uploader_->submit(load);
}

void WeightScheduler::start_load(WeightSlot& slot, RowSelection contents) {
  slot.generation = generation_;
  has_loaded_dense_ |= !is_routed(slot.unit);
  slot.load->selection = contents;
  const bool is_whole = !contents.is_piece && (!contents.rows || contents.rows->size() == store_->unit(slot.unit).rows);
  slot.contents = is_whole ? RowSelection() : std::move(contents);
  try {
    submit(slot.load);
  } catch (...) {
    slot.valid = false;
    for (Event& read : slot.load->displaced_reads) slot.last_reads.emplace_back(lane->weight_stream, std::move(read));
    throw;
  }
}

// Loads the expected units in order, until the next would displace one that is needed sooner.
void WeightScheduler::load_ahead() {
  std::vector<bool> sooner(store_->unit_count(), false);
  for (const size_t unit : in_backward_) sooner[unit] = true;
  const std::span<const size_t> upcoming = order_.upcoming();
  std::array<bool, 2> is_full{sizes_.dense_bytes == 0, !expects_all_experts_};  // per table
  for (const size_t call : upcoming.first(std::min(upcoming.size(), 4 * sooner.size()))) {
    if (is_full[0] && is_full[1]) return;
    const size_t unit = std::min(call, mirrored(call));
    bool& is_table_full = is_full[is_routed(unit) ? 1 : 0];
    if (sooner[unit] || is_table_full || !may_load_ahead_[unit]) continue;
    sooner[unit] = true;
    is_table_full = shared_units_.contains(unit);  // Note [Shared weights]
    if (is_table_full) continue;
    SlotTable& table = table_of(unit);
    if (const SlotTable::Slot found = table.find(unit)) {
      is_table_full = found->was_lent && !has_seen_backward_;  // `end_forward` may yet have to load it again
      continue;
    }
    const SlotTable::Slot slot = table.claim(unit, store_->bytes_of(unit), [&](size_t held) { return sooner[held]; });
    is_table_full = !slot;
    if (slot) start_load(*slot);
  }
}

at::Tensor WeightScheduler::read_rows(size_t weight, const Rows& rows) {
  const EngineOperatorsGuard unseen;
  const c10::InferenceMode versioned(false);
  Lock held = lock();
  write_changed_copy(held, weight, rows);
  const at::Tensor values = apply_casts(store_->read_rows(weight, rows), store_->weight(weight).casts);
  bytes_read_ += values.nbytes();
  return values;
}

WeightScheduler::Traffic WeightScheduler::traffic() {
  const Lock held = lock();
  if (!uploader_) return {forwards_, bytes_read_, 0, 0};
  return {forwards_, bytes_read_ + uploader_->counts.bytes, uploader_->counts.hits, uploader_->counts.misses};
}

at::Tensor WeightScheduler::read(size_t weight) {
  const c10::InferenceMode versioned(false);
  Lock held = lock();
  write_changed_copy(held, weight);
  return apply_casts(store_->read(weight), store_->weight(weight).casts);
}

// The tensor counts its writes on the weight's version counter, so that autograd sees them.
at::Tensor WeightScheduler::share(size_t weight) {
  const EngineOperatorsGuard unseen;
  const c10::InferenceMode versioned(false);
  Lock held = lock();
  c10::Storage memory = shared_memory(held, weight);
  const WeightStore::Weight& stored = store_->weight(weight);
  at::Tensor tensor = shaped_like(stored.like, stored.dtype(), std::move(memory), kHostKeys);
  tensor.unsafeGetTensorImpl()->set_version_counter(stored.like.unsafeGetTensorImpl()->version_counter());
  return tensor;
}

c10::Storage WeightScheduler::shared_memory(Lock& lock, size_t weight) {
  if (c10::Storage copy = copies_.held(weight)) return copy;
  write_changed_copy(lock, weight);
  const WeightStore::Weight& stored = store_->weight(weight);
  if (stored.is_on_disk()) {
    return copies_.add(weight, apply_casts(store_->read(weight), stored.casts), store_->unit(stored.unit).rows);
  }
  prepare_to_change(lock, weight);
  if (!stored.casts.empty()) windows_.retire(weight);
  shared_units_.insert(stored.unit);
  return store_->share(weight);
}

// Note [Shared weights]
void WeightScheduler::write_changed_copy(Lock& lock, size_t weight, const std::optional<Rows>& rows) {
  if (!copies_.is_changed(weight, rows)) return;
  const EngineOperatorsGuard unseen;
  wait_for_loads(lock);  // now, so that the lock is kept from reading the copy to writing it
  copies_.flush(weight,
                [&](const at::Tensor& values) { write_values(lock, weight, values, /*from_its_window=*/false); });
}

// Note [Shared weights]. A loan that must join an open one gets that one's values.
void WeightScheduler::refresh_shared(Lock& lock, std::span<const size_t> units, Pass pass, const WeightLoan& loan) {
  if (copies_.empty() && shared_units_.empty()) return;
  for (const size_t unit : units) {
    if (pass == Pass::Backward ? windows_.slot_of(unit) != nullptr : windows_.is_shown_to(unit, loan.borrower))
      continue;
    const RowSelection selection = selection_of(unit, loan);
    for (const WeightStore::Weight& one : store_->weights_of(unit)) write_changed_copy(lock, one.index, selection.rows);
    if (shared_units_.contains(unit)) drop_slot_of(unit);
  }
}

void WeightScheduler::write(size_t weight, const at::Tensor& values, bool from_its_window) {
  Lock held = lock();
  write_values(held, weight, values, from_its_window);
  const c10::Storage copy = copies_.held(weight);
  if (!copy) return copies_.forget(weight);
  copies_.update(weight, apply_casts(store_->read(weight), store_->weight(weight).casts));
}

void WeightScheduler::write_values(Lock& lock, size_t weight, const at::Tensor& values, bool from_its_window) {
  const bool has_casts = !store_->weight(weight).casts.empty();
  prepare_to_write(lock, weight, /*slot_has_values=*/from_its_window && !has_casts);
  if (has_casts) windows_.retire(weight);
  store_->write(weight, values, store_->weight(weight).dtype());
}

void WeightScheduler::replace(size_t weight, const at::Tensor& values) {
  Lock held = lock();
  prepare_to_write(held, weight, /*slot_has_values=*/false);
  windows_.retire(weight);
  store_->unshare(weight);
  store_->write(weight, values, values.scalar_type());
  copies_.forget(weight);
}

void WeightScheduler::prepare_to_change(Lock& lock, size_t weight) {
  wait_for_loads(lock);
  drop_slot_of(store_->weight(weight).unit);
}

void WeightScheduler::prepare_to_write(Lock& lock, size_t weight, bool slot_has_values) {
  prepare_to_change(lock, weight);
  store_->count_write(weight);
  if (const SlotTable::Slot& shown = windows_.slot_of(store_->weight(weight).unit)) {
    if (!slot_has_values) shown->is_overwritten = true;
  }
}

Casts WeightScheduler::cast(size_t weight, at::ScalarType dtype) {
  Lock held = lock();
  const WeightStore::Weight& stored = store_->weight(weight);
  write_changed_copy(held, weight);
  copies_.forget(weight);
  store_->count_cast(weight);
  if (stored.shared) {
    prepare_to_change(held, weight);
    store_->unshare(weight);
  }
  const bool is_lent = windows_.slot_of(stored.unit) != nullptr;
  if (!is_lent && !stored.fits_room(stored.like.scalar_type()) && stored.fits_room(dtype)) {
    prepare_to_change(held, weight);
    windows_.retire(weight);
    store_->write(weight, apply_casts(store_->read(weight), stored.casts), dtype);
  } else {
    store_->cast(weight, dtype);
    windows_.set_casts(weight, stored.casts);
  }
  return stored.casts;
}

uint64_t WeightScheduler::revision(size_t weight, const std::optional<Rows>& rows) {
  Lock held = lock();
  write_changed_copy(held, weight, rows);
  return store_->weight(weight).revision() + store_->weight(weight).cast_count;
}

void WeightScheduler::load(size_t weight) {
  const Lock held = lock();
  TORCH_CHECK(!is_open_, "The scheduler is open already.");
  store_->load(weight);
}

std::optional<std::pair<FileRange, at::ScalarType>> WeightScheduler::place_in_scratch(size_t weight) {
  const Lock held = lock();
  const WeightStore::Weight& found = store_->weight(weight);
  if (!found.is_on_disk() || !found.is_in_scratch) return std::nullopt;
  return std::pair(found.ranges.at(0), found.dtype_in_file);
}

WeightStore::KeptIn WeightScheduler::kept_in(size_t weight) {
  Lock held = lock();
  write_changed_copy(held, weight);
  return store_->kept_in(weight);
}

void WeightScheduler::invalidate(size_t unit) {
  const Lock held = lock();
  drop_slot_of(unit);
}

void WeightScheduler::drop_slot_of(size_t unit) {
  ++revisions_[unit];
  if (const SlotTable::Slot slot = tables_.empty() ? nullptr : table_of(unit).find(unit)) SlotTable::invalidate(*slot);
  if (const SlotTable::Slot& shown = windows_.slot_of(unit)) SlotTable::invalidate(*shown);
}

}  // namespace ferry::core
