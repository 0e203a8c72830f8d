#include "python/bindings.h"
#include "python/snapshot.h"

namespace ferry::python {
namespace {

using WriterHandle = Handle<detail::Writer>;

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

void bind_sink(py::module_& module) {
  const py::call_guard<WithoutGil> without_gil;
  py::class_<WriterHandle>(module, "Writer")
      .def(py::init([](size_t depth) { return std::make_unique<WriterHandle>(detail::Writer::start(depth)); }))
      .def("put", put)
      .def(
          "flush", [](const WriterHandle& writer) { writer.scheduler->flush(); }, without_gil)
      .def("close", [](const WriterHandle& writer) { writer.scheduler->close(); }, without_gil);
}

}  // namespace ferry::python
