#include "core/pipeline/read_ahead.h"
#include "python/bindings.h"
#include "python/parked.h"

namespace ferry::python {
namespace {

using core::ReadAhead;

class PythonBatch final : public ReadAhead::Batch {
 public:
  struct State {
    Request request;
    py::object object;
    std::optional<Move> move{};
  };

  PythonBatch(const Request& request, py::object object)
      : state(std::unique_ptr<State>(new State{request, std::move(object)})) {}

  void send() override {
    const WithGil gil;
    state->move.emplace(std::exchange(state->object, {}), state->request);
  }

  Parked<State> state;
};

class PythonSource final : public ReadAhead::Source {
 public:
  PythonSource(const Request& request, py::object iterator)
      : state_(std::make_unique<State>(State{request, std::move(iterator)})) {}

  std::unique_ptr<ReadAhead::Batch> pull() override {
    const WithGil gil;
    PyObject* next = unkillable([this] { return PyIter_Next(state_->iterator.ptr()); });
    if (next != nullptr) return std::make_unique<PythonBatch>(state_->request, checked(next));
    if (PyErr_Occurred() == nullptr) return nullptr;
    if (PyErr_ExceptionMatches(PyExc_Exception) != 0) throw py::error_already_set();
    throw ReadAhead::Interrupt(std::make_exception_ptr(py::error_already_set()));
  }

 private:
  struct State {
    Request request;
    py::object iterator;
  };

  Parked<State> state_;
};

// One pass over an iterator. Its owner calls `stop`.
class Epoch {
 public:
  Epoch(const SnapshotRequest& settings, const py::object& iterator, size_t depth, bool threaded) {
    Request request = settings.request;
    if (!threaded) request.options.pinned = core::PinnedRead::Staged;  // the loop itself must not wait for the link
    auto source = std::make_unique<PythonSource>(request, iterator);
    const WithoutGil released;
    reader_ = ReadAhead::start(std::move(source), request.device_is_real ? request.device : c10::kCPU, depth, threaded);
  }
  Epoch(const Epoch&) = delete;
  Epoch& operator=(const Epoch&) = delete;
  ~Epoch() {
    stop();
    if (!reader_->fork_guard.in_own_process()) core::leak(std::move(reader_));
  }

  // Gives `end` at the end. A StopIteration from here comes from code that the walk has called.
  py::object next(py::object end) {
    std::unique_ptr<ReadAhead::Batch> batch;
    wait_interruptibly([&](Clock::time_point soon) {
      if (!reader_->wait_until(soon)) return false;
      batch = reader_->take();
      return true;
    });
    if (!batch) return end;

    const Clock::time_point begin = Clock::now();
    const auto state = static_cast<PythonBatch&>(*batch).state.take();
    state->move->wait_until(Clock::time_point::max());
    py::object moved = state->move->finish();
    finishing_ += Clock::now() - begin;
    ++batches_;
    return moved;
  }

  void stop() {
    const WithoutGil released;
    reader_->stop();
  }

  // Waits until the thread has let go of the iterator.
  void join(std::optional<double> seconds) {
    const auto ended = [this](Clock::time_point deadline) { return reader_->wait_for_end(deadline); };
    if (seconds) {
      const WithoutGil released;
      ended(Clock::now() + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(*seconds)));
    } else {
      wait_interruptibly(ended);
    }
  }

  py::tuple stats() {
    using Seconds = std::chrono::duration<double>;
    const ReadAhead::Waits waits = reader_->waits();
    return py::make_tuple(batches_, Seconds(waits.source).count(), Seconds(waits.copy + finishing_).count());
  }

 private:
  std::shared_ptr<ReadAhead> reader_;
  Clock::duration finishing_{};
  size_t batches_ = 0;
};

}  // namespace

void bind_prefetch(py::module_& module) {
  py::class_<SnapshotRequest>(module, "SnapshotRequest").def(py::init<py::handle, py::handle, py::handle, bool>());
  py::class_<Epoch>(module, "Epoch")
      .def(py::init<const SnapshotRequest&, const py::object&, size_t, bool>())
      .def("next", &Epoch::next)
      .def("stop", &Epoch::stop)
      .def("join", [](Epoch& epoch) { epoch.join(std::nullopt); })
      .def("join_briefly", [](Epoch& epoch, double seconds) { epoch.join(seconds); })
      .def("stats", &Epoch::stats);
}

}  // namespace ferry::python
