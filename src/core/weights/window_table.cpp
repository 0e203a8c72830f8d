#include "core/weights/window_table.h"

#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

#include "core/device/record_stream.h"

namespace ferry::core {

WindowTable::WindowTable(c10::Device device, Lane* lane, const WeightStore& store)
    : device_(device), lane_(lane), store_(store), units_(store.unit_count()), weights_(store.weight_count()) {}

bool WindowTable::is_shown_to(size_t unit, std::thread::id thread) const {
  return std::ranges::count(units_[unit].borrowers, thread) > 0;
}

c10::Storage WindowTable::plain_copy(size_t weight) const {
  const c10::InferenceMode versioned(false);
  const at::Tensor values = store_.read(weight);
  const bool is_own = store_.weight(weight).is_on_disk() && values.storage_offset() == 0;
  return values.to(device_, values.scalar_type(), /*non_blocking=*/false, /*copy=*/!is_own).storage();
}

void WindowTable::show(const SlotTable::Slot& slot) {
  std::vector<SlotWeight> shown;
  shown.reserve(store_.weights_of(slot->unit).size());
  for (const WeightStore::Weight& weight : store_.weights_of(slot->unit)) {
    shown.push_back({.index = weight.index,
                     .unit = weight.unit,
                     .like = weight.like,
                     .casts = weight.casts,
                     .revision = weight.revision(),
                     .memory = lane_ != nullptr ? *slot->memory : plain_copy(weight.index),
                     .offset = lane_ != nullptr ? slot->offset + weight.offset : 0});
  }
  for (SlotWeight& weight : shown) {
    const Window::Pointer window = weights_[weight.index].window.lock();
    weight.was_held = window.defined();
    if (!window) continue;
    window->show(weight.memory, weight.offset);
    window->set_version(weight.version());
  }
  units_[slot->unit] = {slot, std::move(shown), {}};
}

const std::vector<SlotWeight>& WindowTable::add_loan(const SlotTable::Slot& slot, std::thread::id borrower) {
  Unit& unit = units_[slot->unit];
  if (!unit.slot) show(slot);
  unit.has_had_two_threads |= !unit.borrowers.empty() && unit.borrowers.front() != borrower;
  unit.borrowers.push_back(borrower);
  return unit.weights;
}

Window::Pointer WindowTable::window_of(const SlotWeight& weight) {
  Weight& state = weights_[weight.index];
  Window::Pointer window = state.window.lock();
  if (window) return window;
  window = c10::make_intrusive<Window>(weight.index, weight.like.nbytes(), device_, weight.version());
  window->show(weight.memory, weight.offset);
  state.window = window;
  return window;
}

// Another thread may be using the view already, on any stream. So with two threads the host waits, before and after.
void WindowTable::leave(Window& window, const Unit& unit) {
  if (lane_ != nullptr) {
    const c10::Storage shown(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&window));
    const LaneGuard guard(*lane_);
    const c10::Storage own = allocate_device(*lane_, window.nbytes());
    queue_copy_on_device({own, lane_->keys}, {shown, lane_->keys}, window.nbytes());
    if (unit.has_had_two_threads) {
      wait_for_queued_work(*lane_);
      for (const auto& [stream, read] : unit.slot->last_reads) record_stream(*lane_, own, stream);
    }
    window.may_close = false;
    window.own(own);
    if (unit.has_had_two_threads) {
      for (auto& [stream, read] : unit.slot->last_reads) read.record(*lane_, stream);
    }
  }
  window.may_close = false;  // without a lane it shows a copy of its own already
}

void WindowTable::remove_loan(size_t index, std::thread::id borrower, std::optional<c10::Stream> stream,
                              bool made_nodes, const std::shared_ptr<const void>& owner) {
  Unit& open = units_[index];
  open.has_nodes |= made_nodes;
  open.borrowers.erase(std::ranges::find(open.borrowers, borrower));
  if (!open.borrowers.empty()) return;

  const Unit unit = std::exchange(open, {});
  std::exception_ptr error;
  for (const SlotWeight& weight : unit.weights) {
    Weight& state = weights_[weight.index];
    const bool must_leave = std::exchange(state.must_leave, false);
    const Window::Pointer window = state.window.lock();
    if (!window) continue;
    try {
      if (must_leave || !(unit.has_nodes || weight.was_held)) {
        const c10::OptionalStreamGuard guard(stream);
        leave(*window, unit);
      }
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    if (window->may_close) window->close(kClosedWindow, owner);
    if (must_leave || !window->may_close) state.window.reset();
  }
  if (error) std::rethrow_exception(error);
}

void WindowTable::set_casts(size_t weight, const Casts& casts) {
  for (SlotWeight& shown : units_[store_.weight(weight).unit].weights) {
    if (shown.index == weight) shown.casts = casts;
  }
}

void WindowTable::retire(size_t weight) {
  Weight& state = weights_[weight];
  const Window::Pointer window = state.window.lock();
  if (!window) return;
  if (units_[store_.weight(weight).unit].slot) {
    state.must_leave = true;
    return;
  }
  const c10::Storage values = plain_copy(weight);
  window->may_close = false;
  window->own(values);
  state.window.reset();
}

void WindowTable::explain(size_t unit, const std::string& reason) {
  if (units_[unit].slot) return;
  for (const WeightStore::Weight& weight : store_.all_weights_of(unit)) {
    if (const Window::Pointer window = weights_[weight.index].window.lock()) window->close(reason);
  }
}

}  // namespace ferry::core
