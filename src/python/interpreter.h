// The GIL, signals and exceptions, as the bindings need them.
#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <functional>
#include <string>

namespace ferry::python {

namespace py = pybind11;
using Clock = std::chrono::steady_clock;

// Note [Threads at exit]
// Before Python 3.14, a thread that asks for the GIL while the interpreter shuts down is killed by unwinding its stack.
// That would run destructors without the GIL, and abort at the first noexcept frame. Such a thread sleeps instead.
[[noreturn]] void sleep_until_exit();

// Calls `function` of Python's C API, which throws nothing unless the thread is being killed.
template <class Function>
auto unkillable(Function function) {
  try {
    return function();
  } catch (...) {
    sleep_until_exit();
  }
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    unkillable([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

class WithGil {
 public:
  WithGil() : state_(unkillable(PyGILState_Ensure)) {}
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

// Takes a new reference from the C API, and throws the pending error for null.
inline py::object checked(PyObject* object) {
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

inline void checked(int status) {
  if (status < 0) throw py::error_already_set();
}

// Calls `wait` with near deadlines and without the GIL, until it returns true or `deadline` has passed. Signal handlers
// run in between, so Ctrl-C works.
bool wait_interruptibly(const std::function<bool(Clock::time_point)>& wait,
                        Clock::time_point deadline = Clock::time_point::max());

// Sets the Python error that stands for `error`.
void set_python_error(const std::exception_ptr& error);

// Throws `error` as the Python exception of its type, with `remark` added to its message.
[[noreturn]] void throw_with_remark(const std::exception_ptr& error, const std::string& remark);

// Lets the engine's threads call Python, and has them come to rest at exit.
void bind_threads(py::module_& module);

}  // namespace ferry::python
