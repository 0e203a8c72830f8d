#include "python/bindings.h"
#include "python/move.h"

namespace ferry::python {
namespace {

class Transfer {
 public:
  Transfer(py::handle object, py::handle device, py::handle dtype, py::handle skip_keys, bool packed)
      : request_(device, dtype, skip_keys, core::Options::asynchronous(packed)), move_(object, request_) {
    if (request_.device.is_cpu()) move_.call_own_to();  // later, it would read later values
  }

  bool done() { return move_.is_done(); }

  bool wait(double seconds) { return move_.wait_until(deadline_after(seconds)); }

  py::object finish() { return move_.finish(request_.device.is_cpu() ? nullptr : &landed_); }
  void order_on_current_stream() { move_.order_on_current_stream(landed_); }

 private:
  const Request request_;
  Move move_;
  std::vector<at::Tensor> landed_;
};

}  // namespace

void bind_transfer(py::module_& module) {
  py::class_<Transfer>(module, "Transfer")
      .def(py::init<py::handle, py::handle, py::handle, py::handle, bool>())
      .def("done", &Transfer::done)
      .def("wait", &Transfer::wait)
      .def("finish", &Transfer::finish)
      .def("order_on_current_stream", &Transfer::order_on_current_stream);
}

}  // namespace ferry::python
