#pragma once

#include "python/move.h"

namespace ferry::python {

// Python state that a scheduler holds without the GIL, and may destroy on any thread.
template <class State>
class Parked {
 public:
  explicit Parked(std::unique_ptr<State> state) : state_(std::move(state)) {}
  Parked(const Parked&) = delete;
  Parked& operator=(const Parked&) = delete;
  ~Parked() {
    if (!state_) return;
    const WithGil gil;
    state_.reset();
  }

  // These need the GIL.
  State* operator->() const { return state_.get(); }
  std::unique_ptr<State> take() { return std::move(state_); }

 private:
  std::unique_ptr<State> state_;
};

// The arguments of moves whose sources may be refilled, containers included, as soon as they have started.
struct SnapshotRequest {
  SnapshotRequest(py::handle device, py::handle dtype, py::handle skip_keys, bool packed)
      : request(device, dtype, skip_keys, packed) {
    request.options.deferred = request.options.snapshot = true;
    request.policy.copies = Policy::Copies::All;
  }

  Request request;
};

}  // namespace ferry::python
