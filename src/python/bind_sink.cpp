#include "core/pipeline/write_behind.h"
#include "python/bindings.h"
#include "python/parked.h"

namespace ferry::python {
namespace {

using core::WriteBehind;

class PythonWrite final : public WriteBehind::Job {
 public:
  PythonWrite(const Request& request, py::handle object, py::object write, py::tuple arguments)
      : state_(std::unique_ptr<State>(new State{request, std::move(write), std::move(arguments)})) {
    state_->move.emplace(object, state_->request).call_own_to();
  }

  void write() override {
    const WithGil gil;
    const auto state = state_.take();
    const py::tuple arguments = py::make_tuple(state->move->finish()) + state->arguments;
    checked(unkillable([&] { return PyObject_Call(state->write.ptr(), arguments.ptr(), nullptr); }));
  }

 private:
  struct State {
    Request request;
    py::object write;
    py::tuple arguments;
    std::optional<Move> move{};
  };

  Parked<State> state_;
};

// The function to write with comes with each `put`, so that the garbage collector sees who holds it.
class Writer {
 public:
  Writer(const SnapshotRequest& settings, size_t depth)
      : request_(settings.request), writer_(std::make_shared<WriteBehind>(depth)) {}
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer() {
    writer_->abandon();
    if (!writer_->fork_guard.in_own_process()) core::leak(std::move(writer_));
  }

  void put(py::handle object, const py::object& write, const py::tuple& arguments) {
    const auto start = [&] {
      const WithGil gil;
      raise_failure();
      return std::make_unique<PythonWrite>(request_, object, write, arguments);
    };
    raise_failure();
    wait_interruptibly([&](Clock::time_point soon) { return writer_->put_until(soon, start); });
  }

  void flush() {
    const uint64_t jobs = writer_->accepted();
    wait_interruptibly([&](Clock::time_point soon) { return writer_->flush_until(soon, jobs); });
    raise_failure();
  }

  void close() {
    writer_->close();
    flush();
  }

 private:
  void raise_failure() {
    const WriteBehind::Failure failure = writer_->take_failure();
    if (failure.later > 0) throw_with_remark(failure.error, std::to_string(failure.later) + " later writes failed too");
    if (failure.error) std::rethrow_exception(failure.error);
  }

  const Request request_;
  std::shared_ptr<WriteBehind> writer_;
};

}  // namespace

void bind_sink(py::module_& module) {
  py::class_<Writer>(module, "Writer")
      .def(py::init<const SnapshotRequest&, size_t>())
      .def("put", &Writer::put)
      .def("flush", &Writer::flush)
      .def("close", &Writer::close);
}

}  // namespace ferry::python
