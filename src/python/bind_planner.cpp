#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "core/weights/budget.h"
#include "python/bindings.h"

namespace ferry::python {

void bind_planner(py::module_& module) {
  using core::OffloadPlan, core::Role, core::Tier;
  using Indices = std::vector<size_t>;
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

}  // namespace ferry::python
