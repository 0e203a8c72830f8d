// Python's face of `prefetch` and `Sink`.
#include <ferry/detail/pipeline.h>

#include "python/bindings.h"
#include "python/move.h"

namespace ferry::python {
namespace {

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
using EpochHandle = Handle<detail::Epoch>;
using WriterHandle = Handle<detail::Writer>;

// The arguments of moves whose sources, containers included, may be refilled as soon as they have started.
Request snapshot_request(py::handle device, py::handle dtype, py::handle skip_keys, bool packed, bool in_background) {
  Request request(device, dtype, skip_keys, core::Options::snapshotting(packed, in_background));
  request.policy.copies = Policy::Copies::All;
  return request;
}

// An object and, once started, its move.
struct Snapshot {
  Request request;
  py::object object;
  std::optional<Move> move{};

  Move& start() { return move.emplace(std::exchange(object, {}), request); }
};

class PythonBatch final : public detail::PendingBatch {
 public:
  PythonBatch(const Request& request, py::object object)
      : snapshot(dropped_with_gil(new Snapshot{request, std::move(object)})) {}

  void start() override {
    const WithGil gil;
    snapshot->start();
  }

  // The caller holds the GIL.
  void finish() override { snapshot->object = snapshot->move->finish(); }

  const std::shared_ptr<Snapshot> snapshot;
};

detail::Source python_source(const Request& request, py::object iterator) {
  using State = std::pair<Request, py::object>;
  return [state = dropped_with_gil(new State(request, std::move(iterator)))]() -> std::unique_ptr<PythonBatch> {
    const WithGil gil;
    PyObject* next = unkillable([&] { return PyIter_Next(state->second.ptr()); });
    if (next != nullptr) return std::make_unique<PythonBatch>(state->first, checked(next));
    if (PyErr_Occurred() == nullptr) return nullptr;
    if (PyErr_ExceptionMatches(PyExc_Exception) != 0) throw py::error_already_set();
    throw detail::Interrupt(std::make_exception_ptr(py::error_already_set()));
  };
}

std::unique_ptr<EpochHandle> start_epoch(const Request& request, py::object iterator, size_t depth, bool threaded,
                                         std::shared_ptr<detail::PrefetchTotals> totals) {
  detail::Source source = python_source(request, std::move(iterator));
  const c10::Device target = request.device_is_real ? request.device : c10::kCPU;
  const WithoutGil released;
  return std::make_unique<EpochHandle>(
      detail::Epoch::start(std::move(source), target, depth, threaded, std::move(totals)));
}

// Returns `end` at the end. So a StopIteration from here can only come from code that the walk has called.
py::object next_batch(const EpochHandle& epoch, py::object end) {
  std::unique_ptr<detail::PendingBatch> batch;
  {
    const WithoutGil released;
    batch = epoch.scheduler->take();
  }
  if (!batch) return end;
  epoch.scheduler->finish(*batch);
  return static_cast<PythonBatch&>(*batch).snapshot->object;
}

// `write` comes with each call and is not kept here, so that the garbage collector can see who holds it.
void put(const WriterHandle& writer, const Request& request, const py::object& object, const py::object& write,
         const py::tuple& arguments) {
  struct State {
    Snapshot snapshot;
    py::object write;
    py::tuple arguments;
  };
  const WithoutGil released;
  writer.scheduler->put([&]() -> detail::Writer::Write {
    const WithGil gil;
    const auto state = dropped_with_gil(new State{{request, object}, write, arguments});
    state->snapshot.start().call_own_to();
    return [state] {
      const WithGil writing;
      const py::tuple all = py::make_tuple(state->snapshot.move->finish()) + state->arguments;
      checked(unkillable([&] { return PyObject_Call(state->write.ptr(), all.ptr(), nullptr); }));
    };
  });
}

}  // namespace

void bind_pipeline(py::module_& module) {
  using detail::PrefetchTotals;
  const py::call_guard<WithoutGil> without_gil;
  py::class_<Request>(module, "SnapshotRequest").def(py::init(&snapshot_request));
  py::class_<PrefetchTotals, std::shared_ptr<PrefetchTotals>>(module, "PrefetchTotals")
      .def(py::init())
      .def("read", [](const PrefetchTotals& totals) {
        return py::make_tuple(totals.batches.load(), totals.source_wait.load(), totals.copy_wait.load());
      });
  py::class_<EpochHandle>(module, "Epoch")
      .def(py::init(&start_epoch))
      .def("next", next_batch)
      .def(
          "stop", [](const EpochHandle& epoch) { epoch.scheduler->stop(); }, without_gil)
      .def(
          "join", [](const EpochHandle& epoch, double seconds) { epoch.scheduler->join(deadline_after(seconds)); },
          without_gil);
  py::class_<WriterHandle>(module, "Writer")
      .def(py::init([](size_t depth) { return std::make_unique<WriterHandle>(detail::Writer::start(depth)); }))
      .def("put", put)
      .def(
          "flush", [](const WriterHandle& writer) { writer.scheduler->flush(); }, without_gil)
      .def("close", [](const WriterHandle& writer) { writer.scheduler->close(); }, without_gil);
}

}  // namespace ferry::python
