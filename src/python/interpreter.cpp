#include "python/interpreter.h"

#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include <thread>

#include "core/device/autograd_thread.h"
#include "core/device/lane.h"
#include "core/runtime/process.h"

namespace ferry::python {
namespace {

constexpr double kLongestWait = 1e9;  // seconds; more would overflow the clock

// Python starts the thread itself: before 3.12, a process that is forked from any other thread exits with status 1.
// The thread gets a copy of the caller's context variables.
void start_python_thread(const char* name, std::function<void()> body) {
  const WithGil gil;
  const py::cpp_function run(std::move(body), py::call_guard<WithoutGil>());
  const py::object context = py::module_::import("contextvars").attr("copy_context")();
  const py::object thread =
      py::module_::import("threading")
          .attr("Thread")(py::arg("target") = context.attr("run"), py::arg("args") = py::make_tuple(run),
                          py::arg("name") = name, py::arg("daemon") = true);
  try {
    // Under gevent a Python thread is a greenlet, whose waits in the engine would block every other.
    if (PyCFunction_Check(py::module_::import("_thread").attr("start_new_thread").ptr())) {
      thread.attr("start")();
      return;
    }
  } catch (const py::error_already_set& error) {
    // Python 3.12 starts no thread in an exit handler, where a sink must still write.
    if (!error.matches(PyExc_RuntimeError)) throw;
  }
  std::thread([run_thread = py::object(thread.attr("run")).release()] {
    const WithGil own;
    py::reinterpret_steal<py::object>(run_thread)();
  }).detach();
}

void check_signals() {
  if (Py_IsInitialized() == 0) return;
  const WithGil gil;
  checked(PyErr_CheckSignals());
}

void report_unraisable(const std::exception_ptr& error) {
  const WithGil gil;
  const py::error_scope pending;
  const py::str where("a torchferry.Sink that was not closed");
  set_python_error(error);
  PyErr_WriteUnraisable(where.ptr());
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
  } else {  // what `add_note` does from Python 3.11 on
    py::list notes(py::getattr(exception, "__notes__", py::list()));
    notes.append(remark);
    exception.attr("__notes__") = notes;
  }
}

}  // namespace

void sleep_until_exit() {
  while (true) pause();
}

Clock::time_point deadline_after(double seconds) {
  const std::chrono::duration<double> wait(std::clamp(seconds, 0.0, kLongestWait));
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(wait);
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
  const WithGil gil;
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
  core::language() = {start_python_thread, check_signals, throw_with_remark, report_unraisable};
  py::register_local_exception_translator([](std::exception_ptr error) {  // NOLINT(performance-unnecessary-value-param)
    set_python_error(error);
  });
  module.def("flush_sinks", [] { core::finish_stage(core::Task::Stage::Writers); }, py::call_guard<WithoutGil>());
  module.def("begin_exit", core::begin_exit, py::call_guard<WithoutGil>());
  module.def("wait_for_autograd_threads", core::wait_for_autograd_threads, py::call_guard<WithoutGil>());
  module.def("has_used_a_device", core::Lane::any_exists);
}

}  // namespace ferry::python
