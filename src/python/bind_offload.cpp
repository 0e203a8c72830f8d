// The scheduler may take the GIL while it holds its own lock, so each call into it releases the GIL first.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "core/runtime/private_torch.h"
#include "core/weights/budget.h"
#include "core/weights/streamer.h"
#include "python/bindings.h"
#include "python/move.h"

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

void bind_streamer(py::module_& module) {
  using core::WeightScheduler;
  using Home = core::WeightStore::Home;
  const py::call_guard<WithoutGil> without_gil;
  py::enum_<Home>(module, "Home")
      .value("PINNED", Home::Pinned)
      .value("PAGEABLE", Home::Pageable)
      .value("DISK", Home::Disk);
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
      .def("home_of", of_scheduler(&WeightScheduler::home_of), without_gil)
      .def("discard_before", of_scheduler(&WeightScheduler::discard_before), without_gil)
      .def(
          "require_room",
          [](WeightStreamer& streamer, const Indices& weights) { streamer.scheduler.require_room(weights); },
          without_gil);
  module.attr("LARGEST_SLAB") = core::kLargestSlab;
}

void bind_budget(py::module_& module) {
  using core::OffloadPlan, core::Role, core::Tier;
  using Size = std::optional<size_t>;
  py::enum_<Tier>(module, "Tier")
      .value("DEVICE", Tier::Device)
      .value("HOST", Tier::Host)
      .value("HOST_OR_DISK", Tier::HostOrDisk)
      .value("DISK", Tier::Disk);
  py::enum_<Role>(module, "Role")
      .value("FROZEN", Role::Frozen)
      .value("TRAINABLE", Role::Trainable)
      .value("AUXILIARY", Role::Auxiliary);
  py::class_<core::BudgetItem>(module, "BudgetItem").def(py::init<std::string, size_t, Tier, Role>());
  py::class_<core::Budgets>(module, "Budgets").def(py::init<c10::Device, Size, Size, Size, bool>());
  py::class_<core::Block>(module, "Block").def(py::init<size_t, std::string, Indices>());
  py::class_<OffloadPlan>(module, "OffloadPlan")
      .def_readonly("units", &OffloadPlan::units)
      .def_readonly("on_disk", &OffloadPlan::on_disk)
      .def_readonly("units_of", &OffloadPlan::units_of)
      .def_readonly("slot_bytes", &OffloadPlan::slot_bytes)
      .def_readonly("spare_host_bytes", &OffloadPlan::spare_host_bytes);
  module.def("plan_offload", [](const std::vector<core::BudgetItem>& weights, const core::Budgets& budgets,
                                const py::object& find_blocks) {
    return core::plan_offload(weights, budgets, [&](const Indices& streamed, size_t limit) {
      return find_blocks(streamed, limit).cast<std::vector<core::Block>>();
    });
  });
}

// Exchanges the contents and the classes of two tensors, with no line of Python in between for Ctrl-C to stop at.
void swap_tensors(const py::object& swap_contents, py::handle first, py::handle second) {
  const py::type first_class = py::type::of(first);
  const py::type second_class = py::type::of(second);
  const auto set_classes = [&](const py::type& of_first, const py::type& of_second) {
    first.attr("__class__") = of_first;
    second.attr("__class__") = of_second;
  };
  set_classes(second_class, first_class);
  try {
    swap_contents(first, second);
  } catch (...) {
    set_classes(first_class, second_class);
    throw;
  }
}

// Makes reading a wrapper subclass's null data pointer an error. `tensor.data = wrapper` copies that pointer, and no
// Python hook sees it.
void forbid_memory(const at::Tensor& wrapper, std::string reason) {
  core::forbid_data_access(wrapper.storage(), std::move(reason));
}

void share_version(const at::Tensor& tensor, const at::Tensor& other) {
  tensor.unsafeGetTensorImpl()->set_version_counter(other.unsafeGetTensorImpl()->version_counter());
}

// Walks `object` as `torchferry.to` does, but replaces each leaf with `function(leaf)` and moves nothing.
py::object map_leaves(py::handle object, py::object function, py::handle skip_keys) {
  Request request(py::str("cpu"), {}, skip_keys, core::Options());
  request.use_engine = false;
  request.call_to = std::move(function);
  return move_now(object, request);
}

}  // namespace

void bind_offload(py::module_& module) {
  bind_streamer(module);
  bind_budget(module);
  module.def("swap_tensors", swap_tensors);
  module.def("share_version", share_version);
  module.def("forbid_memory", forbid_memory);
  module.def("map_leaves", map_leaves);
}

}  // namespace ferry::python
