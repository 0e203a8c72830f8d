#include "python/sim/findings.h"

#include <pybind11/stl.h>

#include "python/sim/python_stack.h"
#include "sim/checker/watch.h"

namespace ferry::sim {

void bind_findings(pybind11::module_& module) {
  namespace py = pybind11;
  py::class_<Accessor>(module, "Accessor")
      .def_readonly("name", &Accessor::name)
      .def_readonly("device", &Accessor::device)
      .def_readonly("stream", &Accessor::stream)
      .def_readonly("writes", &Accessor::writes)
      .def_readonly("site", &Accessor::site)
      .def_readonly("in_backward", &Accessor::in_backward);
  py::class_<Race>(module, "Race")
      .def_property_readonly("kind", [](const Race& race) { return static_cast<int>(race.kind); })
      .def_property_readonly("shape", [](const Race& race) { return c10::IntArrayRef(race.shape).vec(); })
      .def_property_readonly("dtype",
                             [](const Race& race) { return std::string(c10::getDtypeNames(race.dtype).first); })
      .def_readonly("first", &Race::first)
      .def_readonly("second", &Race::second)
      .def_readonly("first_on_other_stream", &Race::first_on_other_stream)
      .def_readonly("count", &Race::count);
  py::class_<Slow>(module, "Slow")
      .def_property_readonly("kind", [](const Slow& slow) { return static_cast<int>(slow.kind); })
      .def_readonly("site", &Slow::site)
      .def_readonly("count", &Slow::count)
      .def_readonly("bytes", &Slow::bytes)
      .def_readonly("device", &Slow::device);
  py::class_<Span>(module, "Span")
      .def_readonly("name", &Span::name)
      .def_readonly("device", &Span::device)
      .def_readonly("lane", &Span::lane)
      .def_readonly("start", &Span::start)
      .def_readonly("end", &Span::end)
      .def_readonly("bytes", &Span::bytes)
      .def_readonly("site", &Span::site);
  module.def("start_watching", [](bool timeline) { start_watching(find_python_site, timeline); });
  module.def("stop_watching", stop_watching);
  module.def("take_findings", [] {
    Findings found = take_findings();
    return std::tuple(std::move(found.races), std::move(found.slow), std::move(found.timeline));
  });
  module.def("frames_of", frames_of);
}

}  // namespace ferry::sim
