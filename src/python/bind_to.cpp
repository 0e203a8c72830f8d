#include <array>

#include "python/bindings.h"
#include "python/move.h"

namespace ferry::python {
namespace {

bool truth_of(py::handle flag) {
  const int truth = PyObject_IsTrue(flag.ptr());
  checked(truth);
  return truth != 0;
}

std::optional<bool> optional_truth_of(py::handle flag) {
  return flag.is_none() ? std::nullopt : std::optional(truth_of(flag));
}

// to(obj, device, dtype, non_blocking, skip_keys, packed, pin_memory). pybind11's dispatch would be a tenth of a
// small move.
PyObject* to(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  try {
    TORCH_CHECK_TYPE(count == 7, "to takes seven arguments");
    const auto non_blocking = optional_truth_of(arguments[3]);
    const Request request(
        arguments[1], arguments[2], arguments[4],
        core::Options::immediate(truth_of(arguments[5]), non_blocking).pinning_results(truth_of(arguments[6])));
    return move_now(arguments[0], request).release().ptr();
  } catch (const std::exception&) {
    set_python_error(std::current_exception());
    return nullptr;
  }
}

// Without a device, every tensor goes to `call_to`.
py::object move_by_policy(py::handle object, py::handle device, const Policy& policy, py::object call_to,
                          core::PinnedRead pinned, bool side_stream, py::handle skip_keys) {
  Request request(device.is_none() ? py::str("cpu") : device, {}, skip_keys,
                  core::Options::drop_in(pinned, side_stream));
  request.use_engine &= !device.is_none();
  request.policy = policy;
  request.call_to = std::move(call_to);
  return move_now(object, request);
}

}  // namespace

void bind_to(py::module_& module) {
  static std::array<PyMethodDef, 2> methods{
      {{"to", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(to)), METH_FASTCALL, nullptr}, {}}};
  checked(PyModule_AddFunctions(module.ptr(), methods.data()));

  module.def("to_out", [](py::handle object, py::handle device, py::handle dtype, py::handle non_blocking,
                          py::handle skip_keys, py::handle out) {
    // The results are only buffers on the way to `out`, so they may as well be packed.
    const auto options = core::Options::immediate(/*packed=*/true, optional_truth_of(non_blocking));
    move_into(object, out, Request(device, dtype, skip_keys, options));
  });
  module.def("resolve", [](py::handle device) { return Request(device, {}, {}, {}).device_object(); });
  module.def("overlapped_to", [](py::handle object, py::handle device, py::handle skip_keys) {
    return move_now(object, Request(device, {}, skip_keys, core::Options::overlapped(/*packed=*/false)));
  });

  py::enum_<core::PinnedRead>(module, "PinnedRead")
      .value("IN_STREAM_ORDER", core::PinnedRead::InStreamOrder)
      .value("AFTER_QUEUED_WORK", core::PinnedRead::AfterQueuedWork);
  module.def("move_by_policy", move_by_policy);
}

}  // namespace ferry::python
