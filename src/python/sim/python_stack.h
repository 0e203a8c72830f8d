#pragma once

#include <pybind11/pybind11.h>

#include "sim/checker/watch.h"

namespace ferry::sim {

// The calling thread's Python stack as a site. It needs no GIL, and is called under the machine's lock.
Site find_python_site();

// Calls `run`, which enters autograd. Meanwhile the sites of autograd's threads include the calling thread's frames.
pybind11::object call_backward(const pybind11::object& run, const pybind11::args& args, const pybind11::kwargs& kwargs);

// A site's frames from the outermost in, each a (file, line, function). Needs the GIL.
pybind11::list frames_of(Site site);

}  // namespace ferry::sim
