#include "python/bindings.h"
#include "python/snapshot.h"

namespace ferry::python {
namespace {

using EpochHandle = Handle<detail::Epoch>;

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

}  // namespace

void bind_prefetch(py::module_& module) {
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
}

}  // namespace ferry::python
