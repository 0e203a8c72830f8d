#pragma once

#include "python/interpreter.h"

namespace ferry::python {

void bind_to(py::module_& module);
void bind_transfer(py::module_& module);
void bind_prefetch(py::module_& module);
void bind_sink(py::module_& module);
void bind_handoff(py::module_& module);
void bind_checkpoint(py::module_& module);
void bind_offload(py::module_& module);
void bind_activations(py::module_& module);

}  // namespace ferry::python
