#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include "python/interpreter.h"

namespace ferry::python {

// False for a parameter and for any other subclass.
inline bool is_exactly_tensor(py::handle object) {
  return Py_IS_TYPE(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

void bind_tensors(py::module_& module);
void bind_walk(py::module_& module);
void bind_to(py::module_& module);
void bind_transfer(py::module_& module);
void bind_copy_ahead(py::module_& module);
void bind_run_ahead(py::module_& module);
void bind_sink(py::module_& module);
void bind_handoff(py::module_& module);
void bind_checkpoint(py::module_& module);
void bind_planner(py::module_& module);
void bind_streamer(py::module_& module);
void bind_activations(py::module_& module);
void bind_profile(py::module_& module);

}  // namespace ferry::python
