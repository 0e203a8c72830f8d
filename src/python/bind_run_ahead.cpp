// `prefetch` with a source that is run ahead of the loop.
#include "python/bindings.h"
#include "python/snapshot.h"

namespace ferry::python {
namespace {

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
  std::shared_ptr<py::object> source_state;  // just after the source produced this batch; null if it has none
};

struct PythonSource {
  Request request;
  py::object iterator;
  py::object read_state;  // or None

  // The caller holds the GIL.
  std::unique_ptr<PythonBatch> next() const {
    PyObject* object = unkillable([this] { return PyIter_Next(iterator.ptr()); });
    if (object == nullptr && PyErr_Occurred() == nullptr) return nullptr;
    auto batch = std::make_unique<PythonBatch>(request, or_raise(object));
    if (!read_state.is_none()) {
      py::object state = or_raise(unkillable([this] { return PyObject_CallNoArgs(read_state.ptr()); }));
      batch->source_state = dropped_with_gil(new py::object(std::move(state)));
    }
    return batch;
  }

  static py::object or_raise(PyObject* result) {
    if (result != nullptr || PyErr_ExceptionMatches(PyExc_Exception) != 0) return checked(result);
    throw detail::Interrupt(std::make_exception_ptr(py::error_already_set()));
  }
};

// Its methods are called with the GIL.
class PythonEpoch {
 public:
  PythonEpoch(const Request& request, py::object iterator, py::object read_state, size_t depth, bool threaded,
              const py::object& preserve, std::shared_ptr<detail::PrefetchTotals> totals, const PythonEpoch* previous)
      : handle_(nullptr) {
    if (previous != nullptr) source_state = previous->source_state;
    if (source_state.is_none() && !read_state.is_none()) source_state = read_state();
    const auto source = dropped_with_gil(new PythonSource{
        for_snapshots(request, core::Options::snapshotting(request.options.packed, threaded), preserve),
        std::move(iterator), std::move(read_state)});
    const auto pull = [source] {
      const WithGil gil;
      return source->next();
    };
    const c10::Device target = request.device_is_real ? request.device : c10::kCPU;
    const WithoutGil released;
    handle_.scheduler = detail::Epoch::start(pull, target, depth, threaded, std::move(totals),
                                             previous != nullptr ? previous->handle_.scheduler.get() : nullptr);
  }

  // Returns `end` at the end. So a StopIteration from here can only come from code that the walk has called.
  py::object next(const py::object& end) {
    std::unique_ptr<PythonBatch> batch;
    {
      const WithoutGil released;
      batch.reset(static_cast<PythonBatch*>(handle_.scheduler->take().release()));
    }
    if (!batch && !halted_) source_state = py::none();
    if (!batch) return end;
    if (batch->source_state) source_state = *batch->source_state;
    handle_.scheduler->finish(*batch);
    return batch->snapshot->object;
  }

  void halt(bool keep_batches) {
    halted_ = true;
    const WithoutGil released;
    keep_batches ? handle_.scheduler->pause() : handle_.scheduler->stop();
  }

  void join(double seconds) const {
    const WithoutGil released;
    handle_.scheduler->join(deadline_after(seconds));
  }

  // What `read_state` gave for the last batch taken. None once the end was taken, since the source is then not ahead.
  py::object source_state = py::none();

 private:
  Handle<detail::Epoch> handle_;
  bool halted_ = false;
};

}  // namespace

void bind_run_ahead(py::module_& module) {
  py::class_<PythonEpoch>(module, "Epoch")
      .def(py::init<const Request&, py::object, py::object, size_t, bool, const py::object&,
                    std::shared_ptr<detail::PrefetchTotals>, const PythonEpoch*>())
      .def("next", &PythonEpoch::next)
      .def("halt", &PythonEpoch::halt, py::arg("keep_batches"))
      .def("join", &PythonEpoch::join)
      .def_readonly("source_state", &PythonEpoch::source_state);
}

}  // namespace ferry::python
