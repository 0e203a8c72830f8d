#include "python/bindings.h"
#include "python/snapshot.h"

namespace ferry::python {
namespace {

using WriterHandle = Handle<detail::Writer>;

void call_write(const py::object& write, const py::tuple& arguments) {
  const py::object returned = checked(unkillable([&] { return PyObject_Call(write.ptr(), arguments.ptr(), nullptr); }));
  if (!PyCoro_CheckExact(returned.ptr())) return;
  returned.attr("close")();
  TORCH_CHECK_TYPE(false, "A sink's write returned a coroutine, which nobody would await. Run it with asyncio.run.");
}

// Such as: in the write of item 2, whose args were 'shard-2'
std::string describe_write(size_t item, const py::tuple& arguments) {
  constexpr int kLongestArgument = 200;
  std::string text = c10::str("in the write of item ", item);
  try {
    const py::object shortener = py::module_::import("reprlib").attr("Repr")();
    for (const char* limit : {"maxstring", "maxother"}) shortener.attr(limit) = kLongestArgument;
    for (size_t index = 0; index < arguments.size(); ++index) {
      text += (index == 0 ? ", whose args were " : ", ") + shortener.attr("repr")(arguments[index]).cast<std::string>();
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it must not hide the write's own error
  }
  return text;
}

// `write` comes with each call and is not kept here, so that the garbage collector can see who holds it.
void put(const WriterHandle& writer, const Request& request, const py::object& object, const py::object& write,
         const py::tuple& arguments) {
  struct State {
    Snapshot snapshot;
    py::object write;
    py::tuple arguments;
  };
  std::optional<WithoutGil> released(std::in_place);
  const auto prepare = [&]() -> detail::Writer::Write {
    // The GIL is kept from here on, so that little can come between the check for Ctrl-C below and the return to
    // Python. A later Ctrl-C would look like an error of this call, although the object was accepted.
    released.reset();
    const auto state = dropped_with_gil(new State{{request, object}, write, arguments});
    state->snapshot.start().call_own_to();
    checked(PyErr_CheckSignals());
    return [state](size_t item) {
      const WithGil writing;
      try {
        call_write(state->write, py::make_tuple(state->snapshot.move->finish()) + state->arguments);
      } catch (const std::exception&) {
        throw_with_remark(std::current_exception(), describe_write(item, state->arguments));
      }
    };
  };
  // A `__del__` may put while the interpreter is being torn down, when no other thread can run Python any more.
  if (Py_IsInitialized() == 0) return prepare()(0);
  writer.scheduler->put(prepare);
  if (!core::is_exiting()) return;
  released.emplace();
  writer.scheduler->flush_if_exiting();
}

Request sink_request(py::handle dtype, py::handle skip_keys, bool pin_memory, py::object preserve) {
  Request request = for_snapshots(Request(py::str("cpu"), dtype, skip_keys, {}),
                                  core::Options::saving().pinning_results(pin_memory), std::move(preserve));
  request.for_sink = true;
  return request;
}

}  // namespace

void bind_sink(py::module_& module) {
  const py::call_guard<WithoutGil> without_gil;
  module.def("sink_request", sink_request);
  py::class_<WriterHandle>(module, "Writer")
      .def(py::init([](size_t depth) { return std::make_unique<WriterHandle>(detail::Writer::start(depth)); }))
      .def("put", put)
      .def(
          "flush", [](const WriterHandle& writer) { writer.scheduler->flush(); }, without_gil)
      .def("close", [](const WriterHandle& writer) { writer.scheduler->close(); }, without_gil);
}

}  // namespace ferry::python
