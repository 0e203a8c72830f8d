// The scheduler may take the GIL while it holds its own lock, so each call into it releases the GIL first.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "core/device/autograd_thread.h"
#include "core/weights/streamer.h"
#include "python/bindings.h"

namespace ferry::python {
namespace {

using core::WeightStreamer;
using Indices = std::vector<size_t>;
using WeightArguments = std::tuple<std::string, at::Tensor, std::vector<core::FileRange>>;
using UnitArguments = std::pair<std::vector<WeightArguments>, bool>;

std::shared_ptr<WeightStreamer> make_streamer(c10::Device device, const std::vector<UnitArguments>& units,
                                              py::object read, size_t spare_host_bytes, size_t slab_bytes) {
  const std::shared_ptr<py::object> reader(new py::object(std::move(read)), [](py::object* owned) {
    const WithGil gil;
    delete owned;
  });
  const auto read_with_gil = [reader](size_t weight) {
    const WithGil gil;
    return (*reader)(weight).cast<at::Tensor>();
  };
  core::StoreSpec spec{{}, read_with_gil, spare_host_bytes, slab_bytes};
  for (const auto& [weights, on_disk] : units) {
    spec.units.push_back({{}, on_disk});
    for (const auto& [name, like, ranges] : weights) spec.units.back().weights.push_back({name, like, ranges});
  }
  const auto destroy = [](WeightStreamer* streamer) {
    if (!streamer->scheduler.fork_guard.in_own_process()) return;  // Note [Fork]
    const WithoutGil released;
    delete streamer;
  };
  const WithoutGil released;
  return {new WeightStreamer(device, std::move(spec)), destroy};
}

py::object run_forward(WeightStreamer& streamer, bool whole, const py::object& function) {
  py::object result;
  const WithoutGil released;
  streamer.run_forward(whole, [&] {
    const WithGil gil;
    result = function();
  });
  return result;
}

py::object with_weights(WeightStreamer& streamer, const Indices& units, bool exposed, const py::object& function) {
  if (streamer.has_lent(units)) return function();
  core::note_backward(streamer.scheduler.device);
  py::object result;
  const WithoutGil released;
  streamer.with_weights(units, exposed, [&](core::WeightLoan& loan) {
    const WithGil gil;
    result = function();
    // Dropped later, each tensor would take the GIL anew.
    std::erase_if(loan.weights, [](const core::LoanedWeight& weight) { return !weight.is_changed(); });
  });
  return result;
}

py::object lent(const WeightStreamer& streamer, size_t weight, const py::type& type, bool exposed_only) {
  core::LoanedWeight* found = streamer.find(weight, exposed_only);
  if (found == nullptr) return py::none();
  return checked(THPVariable_Wrap(found->tensor(), reinterpret_cast<PyTypeObject*>(type.ptr())));
}

// Binds a method of the streamer's scheduler.
template <class Result, class... Arguments>
auto of_scheduler(Result (core::WeightScheduler::*method)(Arguments...)) {
  return
      [method](WeightStreamer& streamer, Arguments... arguments) { return (streamer.scheduler.*method)(arguments...); };
}

}  // namespace

void bind_streamer(py::module_& module) {
  using core::WeightScheduler;
  using KeptIn = core::WeightStore::KeptIn;
  const py::call_guard<WithoutGil> without_gil;
  py::enum_<KeptIn>(module, "KeptIn")
      .value("PINNED", KeptIn::Pinned)
      .value("PAGEABLE", KeptIn::Pageable)
      .value("DISK", KeptIn::Disk);
  py::class_<WeightStreamer, std::shared_ptr<WeightStreamer>>(module, "WeightStreamer")
      .def(py::init(&make_streamer))
      .def("run_forward", run_forward)
      .def("is_running", &WeightStreamer::is_running)
      .def("with_weights", with_weights)
      .def("lent", lent)
      .def("is_view", &WeightStreamer::is_view)
      .def("read", &WeightStreamer::read, without_gil)
      .def("write", &WeightStreamer::write, py::call_guard<torch::PyWarningHandler, WithoutGil>())  // it may pin
      .def("replace", &WeightStreamer::replace, without_gil)
      .def("cast", &WeightStreamer::cast, without_gil)
      .def("open", of_scheduler(&WeightScheduler::open), without_gil)
      .def("close", of_scheduler(&WeightScheduler::close), without_gil)
      .def("share", of_scheduler(&WeightScheduler::share), without_gil)
      .def("kept_in", of_scheduler(&WeightScheduler::kept_in), without_gil)
      .def("discard_before", of_scheduler(&WeightScheduler::discard_before), without_gil)
      .def(
          "require_room",
          [](WeightStreamer& streamer, const Indices& weights) { streamer.scheduler.require_room(weights); },
          without_gil);
  module.attr("LARGEST_SLAB") = core::kLargestSlab;
}

}  // namespace ferry::python
