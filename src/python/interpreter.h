// The GIL, signals and exceptions, as the bindings need them.
#pragma once

#include <pybind11/pybind11.h>

#include "core/runtime/language.h"

namespace ferry::python {

namespace py = pybind11;
using core::Clock;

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

// Before Python 3.12 the cycle collector runs amid allocations, again and again over new tensors that are all alive.
class CollectorPause {
 public:
  explicit CollectorPause(bool wanted) : resume_(wanted && PyGC_Disable() != 0) {}
  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;
  ~CollectorPause() {
    if (resume_) PyGC_Enable();
  }

 private:
  bool resume_;
};

// Takes a new reference from the C API, and throws the pending error for null.
inline py::object checked(PyObject* object) {
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

inline void checked(int status) {
  if (status < 0) throw py::error_already_set();
}

// The moment that is `seconds` from now, which may be negative or infinite.
Clock::time_point deadline_after(double seconds);

// Sets the Python error that stands for `error`.
void set_python_error(const std::exception_ptr& error);

// Throws `error` as the Python exception of its type, with `remark` added to its message.
[[noreturn]] void throw_with_remark(const std::exception_ptr& error, const std::string& remark);

// Installs Python's LanguageHooks, and binds the functions that finish background work at exit.
void bind_threads(py::module_& module);

}  // namespace ferry::python
