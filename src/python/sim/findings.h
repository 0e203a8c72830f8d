#pragma once

#include <pybind11/pybind11.h>

namespace ferry::sim {

void bind_findings(pybind11::module_& module);

}  // namespace ferry::sim
