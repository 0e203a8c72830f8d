// What the bindings of `prefetch` and `Sink` share.
#pragma once

#include <ferry/detail/pipeline.h>

#include "python/move.h"

namespace ferry::python {

// Shares Python state with the engine, which may drop it on any thread and without the GIL.
template <class State>
std::shared_ptr<State> dropped_with_gil(State* state) {
  return {state, [](State* dropped) {
            const WithGil gil;
            delete dropped;
          }};
}

// Holds a pointer of the engine's, and drops it without the GIL, since that may wait for a thread that needs the GIL.
template <class Scheduler>
struct Handle {
  explicit Handle(std::shared_ptr<Scheduler> scheduler) : scheduler(std::move(scheduler)) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    const WithoutGil released;
    scheduler.reset();
  }

  std::shared_ptr<Scheduler> scheduler;
};

// The same request for sources that may be refilled, containers included, as soon as their moves have started.
inline Request for_snapshots(Request request, core::Options options, py::object preserve) {
  request.options = options;
  request.policy.copies = Policy::Copies::All;
  if (!preserve.is_none()) request.preserve = std::move(preserve);
  return request;
}

// An object and, once started, its move.
struct Snapshot {
  Request request;
  py::object object;
  std::optional<Move> move{};

  Move& start() { return move.emplace(std::exchange(object, {}), request); }
};

}  // namespace ferry::python
