#include "core/offload/scheduler.h"

#include "core/device/record_stream.h"

#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

namespace ferry::core {
namespace {

// The thread that holds the slots may itself be waiting for this one, so the wait for them has a limit.
constexpr std::chrono::seconds kPatienceWithBorrowers{5};

}  // namespace

WeightScheduler::WeightScheduler(c10::Device device, std::span<const UnitSpec> units, WeightReader reader,
                                 size_t slab_bytes)
    : device_(device),
      lane_(Lane::find(device)),
      store_(std::make_shared<WeightStore>(lane_, units, std::move(reader), slab_bytes)),
      loader_(lane_ == nullptr ? nullptr : std::make_shared<UnitLoader>(*lane_, store_)),
      order_(units.size()) {}

WeightScheduler::~WeightScheduler() {
  if (table_) table_->clear();
  if (loader_) loader_->stop();
}

WeightScheduler::Lock WeightScheduler::lock() {
  if (lane_ != nullptr) fork_guard.require_own_process("This offloaded model");
  return Lock(mutex_);
}

// Note [Whose pool]: the weight stream writes this memory, and each loan records its own stream on it.
Arena WeightScheduler::allocate_slots(size_t bytes) const {
  const c10::StreamGuard guard(lane_->weight_stream);
  return make_arena(lane_, allocate_device(*lane_, bytes));
}

void WeightScheduler::open(size_t slot_bytes) {
  if (loader_) loader_->start();
  const Lock held = lock();
  if (lane_ != nullptr) table_.emplace(allocate_slots(slot_bytes / kAlignment * kAlignment));
}

void WeightScheduler::close() {
  const Lock held = lock();
  TORCH_CHECK(borrowers_.empty(), "An offloaded model cannot be restored while it is running.");
  if (!table_) return;
  table_->clear();
  loader_->wait_for_loads();
  loader_->stop();
  overdue_.clear();
  table_.reset();
}

std::vector<at::Tensor> WeightScheduler::copy_plainly(std::span<const size_t> units) const {
  const c10::InferenceMode versioned(false);
  std::vector<at::Tensor> tensors;
  for (const size_t unit : units) {
    for (size_t weight = 0; weight < store_->weights_of(unit).size(); ++weight) {
      const at::Tensor values = store_->read(unit, weight);
      tensors.push_back(values.to(device_, values.scalar_type(), /*non_blocking=*/false, /*copy=*/true));
    }
  }
  return tensors;
}

std::vector<at::Tensor> WeightScheduler::lend(std::span<const size_t> units, bool in_forward, WeightLoan& loan) {
  for (const size_t unit : units) TORCH_CHECK_INDEX(unit < store_->unit_count(), "There is no unit ", unit, ".");
  Lock held = lock();
  if (lane_ == nullptr) return copy_plainly(units);
  TORCH_CHECK(!lane_->is_capturing(), "An offloaded model cannot be captured in a graph.");
  std::erase_if(overdue_, [this](WeightLoan& overdue) { return try_finish(overdue); });
  loan.stream = lane_->current_stream();
  try {
    do {
      borrow(held, units, loan);
    } while (!await_loads(held, loan));
    for (const SlotTable::Slot& slot : loan.slots) {
      slot->load->arrived.block(*loan.stream);
      record_stream(*lane_, *slot->memory, *loan.stream);
    }
    if (in_forward) {
      for (const size_t unit : units) order_.observe(unit);
      load_ahead();
    }
    return loan.make_tensors(*lane_, *store_);
  } catch (...) {
    release(loan);
    throw;
  }
}

void WeightScheduler::borrow(Lock& lock, std::span<const size_t> units, WeightLoan& loan) {
  if (try_borrow(units, /*may_overflow=*/false, loan)) return;
  if (std::ranges::find(borrowers_, loan.borrower) == borrowers_.end()) {
    const auto borrowed = [&] { return try_borrow(units, /*may_overflow=*/false, loan) || borrowers_.empty(); };
    released_.wait_for(lock, kPatienceWithBorrowers, borrowed);
    if (!loan.slots.empty()) return;
  }
  table_->clear();  // the free memory may be fragmented
  try_borrow(units, /*may_overflow=*/true, loan);
}

bool WeightScheduler::try_borrow(std::span<const size_t> units, bool may_overflow, WeightLoan& loan) {
  TORCH_CHECK(table_, "These weights are no longer offloaded.");
  const auto wanted = [&](size_t unit) { return std::ranges::find(units, unit) != units.end(); };
  std::vector<SlotTable::Slot> slots;
  for (const size_t unit : units) {
    SlotTable::Slot slot = table_->find(unit);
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
  const uint64_t forward = forward_;
  lock.unlock();
  for (const SlotTable::Slot& slot : loan.slots) slot->load->queued.wait();
  lock.lock();
  for (const SlotTable::Slot& slot : loan.slots) {
    if (!slot->load->error) continue;
    SlotTable::invalidate(*slot);
    // The last borrower takes the error out, or its traceback would hide a cycle from Python's garbage collector.
    if (slot->forward >= forward) {
      std::rethrow_exception(slot->borrowers == 1 ? std::exchange(slot->load->error, nullptr) : slot->load->error);
    }
    release(loan);
    return false;
  }
  return true;
}

void WeightScheduler::release(WeightLoan& loan) {
  if (loan.slots.empty()) return;
  for (const SlotTable::Slot& slot : std::exchange(loan.slots, {})) --slot->borrowers;
  borrowers_.erase(std::ranges::find(borrowers_, loan.borrower));
  released_.notify_all();
}

// Ends a loan that was given back. If that fails, its slots stay borrowed, so that escaped weights stay valid.
bool WeightScheduler::try_finish(WeightLoan& loan) {
  try {
    loan.move_escaped(*lane_);
    for (const SlotTable::Slot& slot : loan.slots) slot->mark_read(*lane_, *loan.stream);
  } catch (const std::exception&) {
    return false;
  }
  for (const SlotTable::Slot& slot : loan.slots) {
    --slot->borrowers;
    table_->touch(*slot);
  }
  return true;
}

void WeightScheduler::give_back(WeightLoan loan, bool run_ahead) {
  if (loan.slots.empty()) return;
  const Lock held = lock();
  borrowers_.erase(std::ranges::find(borrowers_, loan.borrower));
  released_.notify_all();
  if (!try_finish(loan)) overdue_.push_back(std::move(loan));
  if (run_ahead) load_ahead();
}

void WeightScheduler::end_forward(bool whole) {
  const Lock held = lock();
  order_.end_forward(whole);
  if (whole && table_ && !lane_->is_capturing()) load_ahead();
  ++forward_;
}

void WeightScheduler::start_load(WeightSlot& slot) {
  slot.forward = forward_;
  try {
    loader_->submit(slot.load);
  } catch (...) {
    slot.valid = false;
    for (Event& read : slot.load->last_reads) slot.last_reads.emplace_back(lane_->weight_stream, std::move(read));
    throw;
  }
}

// Loads the expected units in order, until the next would displace one that is needed sooner.
void WeightScheduler::load_ahead() {
  std::vector<bool> sooner(store_->unit_count(), false);
  const std::span<const size_t> upcoming = order_.upcoming();
  for (const size_t unit : upcoming.first(std::min(upcoming.size(), 4 * sooner.size()))) {
    if (sooner[unit]) continue;
    sooner[unit] = true;
    if (table_->find(unit)) continue;
    const SlotTable::Slot slot = table_->claim(unit, store_->bytes_of(unit), [&](size_t held) { return sooner[held]; });
    if (!slot) return;
    start_load(*slot);
  }
}

at::Tensor WeightScheduler::read(size_t unit, size_t weight) {
  const c10::InferenceMode versioned(false);
  const Lock held = lock();
  return store_->read(unit, weight);
}

void WeightScheduler::write(size_t unit, size_t weight, const at::Tensor& values) {
  const Lock held = lock();
  if (table_) {
    if (const SlotTable::Slot slot = table_->find(unit)) SlotTable::invalidate(*slot);
    loader_->wait_for_loads();
  }
  store_->write(unit, weight, values);
}

void WeightScheduler::wait_for_loads() {
  const Lock held = lock();
  if (table_) loader_->wait_for_loads();
}

void WeightScheduler::invalidate(size_t unit) {
  const Lock held = lock();
  if (const SlotTable::Slot slot = table_ ? table_->find(unit) : nullptr) SlotTable::invalidate(*slot);
}

void WeightScheduler::discard_before(size_t unit) {
  const Lock held = lock();
  TORCH_CHECK(!table_, "The scheduler is still open.");
  store_->discard_before(unit);
}

}  // namespace ferry::core
