#include "core/weights/scheduler.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "core/device/record_stream.h"

namespace ferry::core {
namespace {

// The thread that holds the slots may itself be waiting for this one, so the wait for them has a limit.
constexpr std::chrono::seconds kPatienceWithBorrowers{5};
constexpr std::chrono::microseconds kPatienceAtRelease{20'000};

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
      order_(2 * store_->unit_count()) {}

WeightScheduler::~WeightScheduler() {
  if (table_) table_->clear();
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
Arena WeightScheduler::allocate_slots(size_t bytes) const {
  const c10::StreamGuard guard(lane->weight_stream);
  return make_arena(lane, allocate_device(*lane, bytes));
}

void WeightScheduler::open(size_t slot_bytes) {
  if (uploader_) uploader_->start();
  const Lock held = lock();
  if (lane != nullptr) table_.emplace(allocate_slots(slot_bytes / kAlignment * kAlignment));
  is_open_ = true;
}

void WeightScheduler::close() {
  Lock held = lock();
  // A backward that has failed ends its loan a moment after it has raised.
  released_.wait_for(held, std::chrono::seconds(1), [this] { return borrowers_.empty(); });
  if (table_) table_->clear();
  wait_for_loads(held);
  TORCH_CHECK(borrowers_.empty(), "An offloaded model cannot be restored while it is running.");
  shared_units_.clear();
  is_open_ = false;
  for (size_t unit = 0; unit < store_->unit_count(); ++unit) windows_.explain(unit, kRestoredModel);
  if (!table_) return;
  uploader_->stop();
  table_.reset();
}

void WeightScheduler::discard_before(size_t unit) {
  const Lock held = lock();
  TORCH_CHECK(!table_, "The scheduler is still open.");
  store_->discard_before(unit);
}

// Afterwards nothing reads the store until the lock is released.
void WeightScheduler::wait_for_loads(Lock& lock) {
  while (table_ && !is_ready(uploader_->latest())) wait_until_queued(lock, uploader_->latest());
  if (table_) uploader_->wait_for_loads();
}

void WeightScheduler::lend(std::span<const size_t> units, Pass pass, WeightLoan& loan) {
  for (const size_t unit : units) TORCH_CHECK_INDEX(unit < store_->unit_count(), "There is no unit ", unit, ".");
  const EngineOperatorsGuard unseen;
  Lock held = lock();
  TORCH_CHECK(lane == nullptr || !lane->is_capturing(), "An offloaded model cannot be captured in a graph.");
  if (pass == Pass::None) reload_shared(held);
  if (pass != Pass::Backward) wait_for_outdated(held, units);
  refuse_overwritten(units);
  if (lane != nullptr) loan.stream = lane->current_stream();
  try {
    do {
      borrow(held, units, pass, loan);
    } while (lane != nullptr && !await_loads(held, loan));
    for (const SlotTable::Slot& slot : loan.slots) {
      if (loan.stream) {
        slot->load->arrived.block(*loan.stream);
        record_stream(*lane, *slot->memory, *loan.stream);
      }
      loan.joins_another |= windows_.slot_of(slot->unit) != nullptr;
      const std::vector<SlotWeight>& weights = windows_.add_loan(slot, loan.borrower);
      ++loan.shown_slots;
      loan.weights.reserve(loan.weights.size() + weights.size());
      for (const SlotWeight& weight : weights) loan.weights.emplace_back(weight, windows_.window_of(weight));
    }
    if (pass != Pass::None && lane != nullptr) {
      observe(units, pass);
      load_ahead();
    }
  } catch (...) {
    loan.weights.clear();
    release(loan, {.made_nodes = true});
    throw;
  }
}

// All loans of a unit share one slot. So new values can be lent only after the other threads have left the block.
void WeightScheduler::wait_for_outdated(Lock& lock, std::span<const size_t> units) {
  const auto is_in_the_way = [&](size_t unit) {
    const SlotTable::Slot& slot = windows_.slot_of(unit);
    return slot && !slot->valid && !windows_.is_shown_to(unit, std::this_thread::get_id());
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
// until the next unit's.
void WeightScheduler::observe(std::span<const size_t> units, Pass pass) {
  if (pass == Pass::Forward) {
    in_backward_.clear();
    for (const size_t unit : units) order_.observe(unit);
    return;
  }
  has_seen_backward_ = true;
  const auto is_current = [&](size_t unit) { return std::ranges::find(in_backward_, unit) != in_backward_.end(); };
  if (std::ranges::all_of(units, is_current)) return;
  in_backward_.assign(units.begin(), units.end());
  for (const size_t unit : units) order_.observe(mirrored(unit));
}

// A backward does not wait for other loans, since one of them may belong to the thread that waits for it.
void WeightScheduler::borrow(Lock& lock, std::span<const size_t> units, Pass pass, WeightLoan& loan) {
  if (try_borrow(units, /*may_overflow=*/false, loan)) return;
  if (pass != Pass::Backward && std::ranges::find(borrowers_, loan.borrower) == borrowers_.end()) {
    const auto borrowed = [&] { return try_borrow(units, /*may_overflow=*/false, loan) || borrowers_.empty(); };
    released_.wait_for(lock, kPatienceWithBorrowers, borrowed);
    if (!loan.slots.empty()) return;
  }
  table_->clear();  // the free memory may be fragmented
  try_borrow(units, /*may_overflow=*/true, loan);
}

bool WeightScheduler::try_borrow(std::span<const size_t> units, bool may_overflow, WeightLoan& loan) {
  TORCH_CHECK(is_open_, kRestoredModel);
  const auto wanted = [&](size_t unit) { return std::ranges::find(units, unit) != units.end(); };
  std::vector<SlotTable::Slot> slots;
  for (const size_t unit : units) {
    SlotTable::Slot slot = windows_.slot_of(unit);
    if (!slot) slot = table_ ? table_->find(unit) : SlotTable::standalone(unit, nullptr);
    if (!slot) {
      slot = table_->claim(unit, store_->bytes_of(unit), wanted);
      if (!slot && !may_overflow) return false;
      if (!slot) slot = SlotTable::standalone(unit, allocate_slots(store_->bytes_of(unit)));
      start_load(*slot);
    }
    slots.push_back(std::move(slot));
  }
  if (slots.empty()) return true;
  borrowers_.push_back(loan.borrower);
  for (const SlotTable::Slot& slot : slots) ++slot->borrowers;
  loan.slots = std::move(slots);
  return true;
}

// Waits until the loan's copies are queued. Releases the loan and returns false if a load has to be tried again.
bool WeightScheduler::await_loads(Lock& lock, WeightLoan& loan) {
  const uint64_t generation = generation_;
  for (const SlotTable::Slot& slot : loan.slots) wait_until_queued(lock, slot->load->queued);
  for (const SlotTable::Slot& slot : loan.slots) {
    const SlotTable::Slot& shown = windows_.slot_of(slot->unit);
    if (shown ? shown == slot : slot->valid && !slot->load->error) continue;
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
  if (!loan.stream || loan.shown_slots == 0) return;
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
    if (table_) table_->touch(*slot);
  }
  attempt([&] { mark_read(loan); });
  for (const SlotTable::Slot& slot : std::exchange(loan.slots, {})) --slot->borrowers;
  loan.shown_slots = 0;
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
  if (end.run_ahead && table_) load_ahead();
}

void WeightScheduler::explain(std::span<const size_t> units, const std::string& reason) {
  const Lock held = lock();
  for (const size_t unit : units) windows_.explain(unit, reason);
}

void WeightScheduler::begin_forward() {
  const EngineOperatorsGuard unseen;
  Lock held = lock();
  ++generation_;
  reload_shared(held);
}

void WeightScheduler::end_forward(bool whole) {
  const bool has_grad_mode = c10::GradMode::is_enabled();
  const EngineOperatorsGuard unseen;
  const Lock held = lock();
  const bool expects_backward = has_seen_backward_ && has_grad_mode;
  order_.end_forward(whole && !expects_backward);
  if (whole && table_ && !lane->is_capturing()) load_ahead();
  ++generation_;
}

// Note [Shared weights]
void WeightScheduler::reload_shared(Lock& lock) {
  for (const size_t unit : shared_units_) drop_slot_of(unit);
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

void WeightScheduler::start_load(WeightSlot& slot) {
  slot.generation = generation_;
  slot.load->through_staging = shared_units_.contains(slot.unit);
  try {
    uploader_->submit(slot.load);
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
  for (const size_t call : upcoming.first(std::min(upcoming.size(), 4 * sooner.size()))) {
    const size_t unit = std::min(call, mirrored(call));
    if (sooner[unit]) continue;
    sooner[unit] = true;
    if (table_->find(unit)) continue;
    const SlotTable::Slot slot = table_->claim(unit, store_->bytes_of(unit), [&](size_t held) { return sooner[held]; });
    if (!slot) return;
    start_load(*slot);
  }
}

at::Tensor WeightScheduler::read(size_t weight) {
  const c10::InferenceMode versioned(false);
  const Lock held = lock();
  return apply_casts(store_->read(weight), store_->weight(weight).casts);
}

at::Tensor WeightScheduler::share(size_t weight) {
  const EngineOperatorsGuard unseen;
  Lock held = lock();
  if (!store_->weight(weight).is_on_disk()) {
    prepare_to_change(held, weight);
    if (!store_->weight(weight).casts.empty()) windows_.retire(weight);
    shared_units_.insert(store_->weight(weight).unit);
  }
  return store_->share(weight);
}

void WeightScheduler::write(size_t weight, const at::Tensor& values, bool from_its_window) {
  Lock held = lock();
  const bool has_casts = !store_->weight(weight).casts.empty();
  prepare_to_write(held, weight, /*slot_has_values=*/from_its_window && !has_casts);
  if (has_casts) windows_.retire(weight);
  store_->write(weight, values, store_->weight(weight).dtype());
}

void WeightScheduler::replace(size_t weight, const at::Tensor& values) {
  Lock held = lock();
  prepare_to_write(held, weight, /*slot_has_values=*/false);
  windows_.retire(weight);
  store_->unshare(weight);
  store_->write(weight, values, values.scalar_type());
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

uint64_t WeightScheduler::revision(size_t weight) {
  const Lock held = lock();
  return store_->weight(weight).revision() + store_->weight(weight).cast_count;
}

void WeightScheduler::require_room(std::span<const size_t> weights) {
  const Lock held = lock();
  store_->require_room(weights);
}

WeightStore::KeptIn WeightScheduler::kept_in(size_t weight) {
  const Lock held = lock();
  return store_->kept_in(weight);
}

void WeightScheduler::invalidate(size_t unit) {
  const Lock held = lock();
  drop_slot_of(unit);
}

void WeightScheduler::drop_slot_of(size_t unit) {
  if (const SlotTable::Slot slot = table_ ? table_->find(unit) : nullptr) SlotTable::invalidate(*slot);
  if (const SlotTable::Slot& shown = windows_.slot_of(unit)) SlotTable::invalidate(*shown);
}

}  // namespace ferry::core
