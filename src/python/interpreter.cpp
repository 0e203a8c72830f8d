#include "python/interpreter.h"

#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include <future>

#include "core/device/lane.h"
#include "core/runtime/process.h"

namespace ferry::python {
namespace {

constexpr std::chrono::milliseconds kSignalInterval{50};

// One Python thread state for the thread's whole life, so that its `threading.local` values last.
void enter_python(const std::function<void()>& body) {
  const WithGil gil;
  const WithoutGil released;
  body();
}

void report_unraisable(const std::exception_ptr& error) {
  const WithGil gil;
  const py::error_scope pending;
  const py::str where("a torchferry.Sink that was not closed");
  set_python_error(error);
  PyErr_WriteUnraisable(where.ptr());
}

// So that Ctrl-C can end a process whose exit waits for a write that is stuck.
void run_interruptibly(void (*wait)()) {
  const auto task = std::make_shared<std::packaged_task<void()>>(wait);
  std::future<void> ended = task->get_future();
  core::start_thread("ferry-exit", [task] { (*task)(); });
  wait_interruptibly([&ended](Clock::time_point soon) { return ended.wait_until(soon) == std::future_status::ready; });
  ended.get();
}

// Only a message that is the exception's sole argument can be extended; a KeyError's is the key.
void add_remark(const py::object& exception, const std::string& remark) {
  const py::tuple arguments = exception.attr("args");
  const bool prints_arguments =
      Py_TYPE(exception.ptr())->tp_str == reinterpret_cast<PyTypeObject*>(PyExc_BaseException)->tp_str;
  if (prints_arguments && arguments.empty()) {
    exception.attr("args") = py::make_tuple(remark);
  } else if (prints_arguments && arguments.size() == 1 && py::isinstance<py::str>(arguments[0])) {
    const py::str message = arguments[0];
    if (!message.contains(remark)) exception.attr("args") = py::make_tuple(py::str("{} ({})").format(message, remark));
  } else if (py::hasattr(exception, "add_note")) {
    exception.attr("add_note")(remark);
  }
}

}  // namespace

void sleep_until_exit() {
  while (true) pause();
}

bool wait_interruptibly(const std::function<bool(Clock::time_point)>& wait, Clock::time_point deadline) {
  while (true) {
    {
      const WithoutGil released;
      if (wait(std::min(deadline, Clock::now() + kSignalInterval))) return true;
    }
    checked(PyErr_CheckSignals());
    if (Clock::now() >= deadline) return false;
  }
}

void set_python_error(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const py::error_already_set& python) {
    PyErr_Restore(py::object(python.type()).release().ptr(), py::object(python.value()).release().ptr(),
                  py::object(python.trace()).release().ptr());
  } catch (const py::builtin_exception& builtin) {
    builtin.set_error();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception&) {
    torch::translate_exception_to_python(error);
  }
}

void throw_with_remark(const std::exception_ptr& error, const std::string& remark) {
  set_python_error(error);
  py::error_already_set raised;
  if (raised.matches(PyExc_Exception)) {
    try {
      add_remark(raised.value(), remark);
    } catch (const py::error_already_set&) {  // NOLINT(bugprone-empty-catch): a frozen exception stays as it is
    }
  }
  throw std::move(raised);
}

void bind_threads(py::module_& module) {
  core::thread_host() = {enter_python, report_unraisable};
  py::register_local_exception_translator([](std::exception_ptr error) {  // NOLINT(performance-unnecessary-value-param)
    set_python_error(error);
  });
  module.def("flush_sinks", [] { run_interruptibly([] { core::finish_work(core::Task::Stage::Writers); }); });
  module.def("begin_exit", [] { run_interruptibly(core::begin_exit); });
  module.def("has_used_a_device", core::Lane::any_exists);
}

}  // namespace ferry::python
