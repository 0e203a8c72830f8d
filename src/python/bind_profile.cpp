#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "core/profile/step_profile.h"
#include "python/bindings.h"

namespace ferry::python {

namespace {

// A signal's handler may raise inside an observer, where torch would swallow the error.
void raise_later(py::error_already_set error) {
  const auto raise = [](void* pending) {
    std::unique_ptr<py::error_already_set>(static_cast<py::error_already_set*>(pending))->restore();
    return -1;
  };
  Py_AddPendingCall(raise, new py::error_already_set(std::move(error)));
}

}  // namespace

void bind_profile(py::module_& module) {
  using core::StepProfile, core::StepTimes;
  const py::call_guard<WithoutGil> without_gil;
  py::class_<StepTimes>(module, "StepTimes")
      .def_readonly("steps", &StepTimes::steps)
      .def_readonly("source", &StepTimes::source)
      .def_readonly("uploads", &StepTimes::uploads)
      .def_readonly("plain_uploads", &StepTimes::plain_uploads)
      .def_readonly("downloads", &StepTimes::downloads)
      .def_readonly("between_devices", &StepTimes::between_devices)
      .def_readonly("weights", &StepTimes::weights)
      .def_readonly("compute", &StepTimes::compute)
      .def_readonly("host", &StepTimes::host)
      .def_readonly("plain_bytes", &StepTimes::plain_bytes);
  py::enum_<StepProfile::Activity>(module, "Activity")
      .value("OTHER", StepProfile::Activity::Other)
      .value("SOURCE", StepProfile::Activity::Source)
      .value("WAITING_FOR_DEVICE", StepProfile::Activity::WaitingForDevice);
  // Another thread may be inside one of its callbacks at any time, so a profile is never destroyed.
  py::class_<StepProfile, std::unique_ptr<StepProfile, py::nodelete>>(module, "StepProfile")
      .def(py::init([](py::object on_wait) {
        return new StepProfile([on_wait = on_wait.release()](double seconds, bool is_upload) {
          if (core::is_exiting()) return;
          const WithGil gil;
          const py::error_scope keeps_the_operators_error;
          try {
            on_wait(seconds, is_upload);
          } catch (py::error_already_set& error) {
            raise_later(std::move(error));
          }
        });
      }))
      .def_property_readonly("device", py::cpp_function(&StepProfile::device, without_gil))
      .def("begin_step", &StepProfile::begin_step, without_gil)
      .def("end_step", &StepProfile::end_step, without_gil)
      .def("leave_epoch", &StepProfile::leave_epoch, without_gil)
      .def("set_activity", &StepProfile::set_activity, without_gil)
      .def("lacks_samples", &StepProfile::lacks_samples, without_gil)
      .def("totals", &StepProfile::totals, without_gil)
      .def("forget", &StepProfile::forget, without_gil)
      .def("close", &StepProfile::close, without_gil);
}

}  // namespace ferry::python
