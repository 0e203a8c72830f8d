#include <ATen/core/CachingHostAllocator.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Generator.h>

#include "ferry/sim.h"
#include "python/sim/python_stack.h"
#include "sim/backend/backend.h"
#include "sim/checker/watch.h"
#include "sim/cuda/operators.h"
#include "sim/model/machine.h"
#include "sim/model/testing.h"

namespace py = pybind11;

namespace ferry::sim {
namespace {

void translate_error(std::exception_ptr error) {  // NOLINT(performance-unnecessary-value-param): pybind11's signature
  try {
    if (error) std::rethrow_exception(error);
  } catch (const c10::ValueError& failure) {
    PyErr_SetString(PyExc_ValueError, failure.what_without_backtrace());
  } catch (const c10::Error& failure) {
    PyErr_SetString(PyExc_RuntimeError, failure.what_without_backtrace());
  }
}

py::dict counters_as_dict() {
  using py::literals::operator""_a;
  const Counters c = counters();
  return py::dict("h2d"_a = c.h2d, "d2h"_a = c.d2h, "d2d"_a = c.d2d, "bytes"_a = c.bytes, "pageable"_a = c.pageable,
                  "side_copies"_a = c.side_copies, "kernels"_a = c.kernels, "host_waits"_a = c.host_waits,
                  "stream_waits"_a = c.stream_waits, "set_device"_a = c.set_device, "device_allocs"_a = c.device_allocs,
                  "pinned_allocs"_a = c.pinned_allocs, "device_bytes"_a = c.device_bytes,
                  "pinned_bytes"_a = c.pinned_bytes);
}

void bind_machine(py::module_& module) {
  module.def("enable", enable);
  module.def("set_memory_limit", set_memory_limit);
  module.def("set_pinned_limit", set_pinned_limit);
  module.def("contexts", contexts);
  module.def("counters", counters_as_dict);
  module.def("costs", [] {
    const Costs current = costs();
    return std::tuple(current.bandwidth, current.latency, current.operator_cost);
  });
  module.def("configure", [](double bandwidth, double latency, double operator_cost) {
    configure({bandwidth, latency, operator_cost});
  });
  module.def("work", [](double ms, c10::DeviceIndex device) { work(ms, c10::Device(front_end().type, device)); });
  module.def("work_on_host", [](double ms) { work(ms, at::kCPU); });
  module.def("now", now);
  module.def("device_type", [] { return front_end().name; });
  module.def("replace_cuda_kernels", replace_cuda_kernels);
  module.def("set_host_only", set_host_only);
}

// What torch.sim needs beyond torch.accelerator.
void bind_device_module(py::module_& module) {
  module.def("device_count", [] { return device_count().load(); });
  module.def("checked_index", checked_index);
  module.def("in_bad_fork", in_bad_fork);
  module.def("restore_device", [](c10::DeviceIndex device) { this_thread().device = checked_index(device); });
  module.def("exchange_stream", [](c10::DeviceIndex device, c10::StreamId stream) {
    return std::exchange(this_thread().streams[checked_index(device)], stream);
  });
  module.def("memory_info", [](c10::DeviceIndex device) { return device_allocator()->getMemoryInfo(device); });
  module.def("empty_pinned_cache", [] { at::getHostAllocator(kSim)->empty_cache(); });
  module.def("default_generator", [](c10::DeviceIndex device) {
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(default_generator(device)));
  });
}

void bind_testing(py::module_& module) {
  py::enum_<Fault>(module, "Fault")
      .value("DEVICE_ALLOCATION", Fault::kDeviceAllocation)
      .value("PINNED_ALLOCATION", Fault::kPinnedAllocation)
      .value("COPY", Fault::kCopy);
  module.def("inject_fault", inject_fault, py::arg("fault"), py::arg("nth") = 1);
  module.def("fault_fired", fault_fired);
  module.def("hold", [](c10::DeviceIndex device, c10::StreamId stream) {
    return hold(c10::Stream(c10::Stream::UNSAFE, {front_end().type, device}, stream));
  });
  module.def("release", release);
  module.def("event_records", event_records);
}

void bind_findings(py::module_& module) {
  py::class_<Accessor>(module, "Accessor")
      .def_readonly("name", &Accessor::name)
      .def_readonly("device", &Accessor::device)
      .def_readonly("stream", &Accessor::stream)
      .def_readonly("writes", &Accessor::writes)
      .def_readonly("site", &Accessor::site);
  py::class_<Race>(module, "Race")
      .def_property_readonly("kind", [](const Race& race) { return static_cast<int>(race.kind); })
      .def_property_readonly("shape", [](const Race& race) { return c10::IntArrayRef(race.shape).vec(); })
      .def_property_readonly("dtype",
                             [](const Race& race) { return std::string(c10::getDtypeNames(race.dtype).first); })
      .def_readonly("first", &Race::first)
      .def_readonly("second", &Race::second)
      .def_readonly("first_on_other_stream", &Race::first_on_other_stream)
      .def_readonly("cause", &Race::cause)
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
    return std::tuple(std::move(found.races), std::move(found.slow), std::move(found.timeline), found.copies,
                      found.kernels);
  });
  module.def("call_backward", call_backward);
  module.def("frames_of", frames_of);
}

}  // namespace
}  // namespace ferry::sim

PYBIND11_MODULE(_sim, module) {
  py::register_local_exception_translator(ferry::sim::translate_error);
  ferry::sim::bind_machine(module);
  ferry::sim::bind_device_module(module);
  ferry::sim::bind_testing(module);
  ferry::sim::bind_findings(module);
}
