#include <c10/util/ScopeExit.h>

#include <mutex>

#include "python/bindings.h"
#include "python/move.h"

namespace ferry::python {
namespace {

// The result is kept here, and not in Python, where Ctrl-C could come between making it and storing it.
class Transfer {
 public:
  Transfer(py::handle object, py::handle device, py::handle dtype, py::handle skip_keys, bool packed, bool pin_memory)
      : request_(device, dtype, skip_keys, core::Options::asynchronous(packed).pinning_results(pin_memory)),
        move_(object, request_) {
    if (request_.device.is_cpu()) move_.call_own_to();  // later, it would read later values
  }

  bool done() {
    const auto lock = take_turn();
    return move_.is_done();
  }

  bool wait(double seconds) { return move_.wait_until(deadline_after(seconds)); }

  // After an error it may be called again, and goes on where it stopped.
  py::object result() {
    const auto lock = take_turn();
    TORCH_CHECK(!finishing_,
                "Transfer.result() was called while this thread was making that result, by a signal "
                "handler, a __del__ or an object's own `to`.");
    finishing_ = true;
    const auto reset = c10::make_scope_exit([this] { finishing_ = false; });
    move_.order_on_current_stream(landed_);
    if (!result_) result_ = move_.finish(request_.device.is_cpu() ? nullptr : &landed_);
    return result_;
  }

 private:
  // The mutex is recursive because a signal handler or a `__del__` may call in while this thread holds it.
  std::unique_lock<std::recursive_mutex> take_turn() {
    fork_guard_.require_own_process("This transfer");
    const WithoutGil released;
    return std::unique_lock(mutex_);
  }

  const Request request_;
  Move move_;
  const core::ForkGuard fork_guard_;
  std::recursive_mutex mutex_;
  bool finishing_ = false;
  std::vector<at::Tensor> landed_;
  py::object result_;
};

}  // namespace

void bind_transfer(py::module_& module) {
  py::class_<Transfer>(module, "Transfer")
      .def(py::init<py::handle, py::handle, py::handle, py::handle, bool, bool>())
      .def("done", &Transfer::done)
      .def("wait", &Transfer::wait)
      .def("result", &Transfer::result);
}

}  // namespace ferry::python
