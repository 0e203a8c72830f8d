#include <pybind11/stl.h>

#include "core/weights/budget.h"
#include "python/bindings.h"

namespace ferry::python {

void bind_planner(py::module_& module) {
  using core::Access, core::Block, core::Budgets, core::OffloadPlan, core::Role, core::SlotSizes, core::Tier;
  py::enum_<Tier>(module, "Tier")
      .value("DEVICE", Tier::Device)
      .value("HOST", Tier::Host)
      .value("HOST_OR_DISK", Tier::HostOrDisk)
      .value("DISK", Tier::Disk);
  py::enum_<Role>(module, "Role")
      .value("FROZEN", Role::Frozen)
      .value("TRAINABLE", Role::Trainable)
      .value("AUXILIARY", Role::Auxiliary)
      .value("PLACED", Role::Placed);
  py::enum_<Access>(module, "Access")
      .value("WHOLE", Access::Whole)
      .value("PIECES", Access::Pieces)
      .value("LOOKUP", Access::Lookup)
      .value("EXPERTS", Access::Experts);
  py::class_<core::BudgetItem>(module, "BudgetItem").def(py::init<std::string, size_t, Tier, Role>());
  py::class_<Budgets>(module, "Budgets")
      .def(py::init<size_t, std::optional<size_t>, std::string, bool, bool, bool>(), py::arg("on_device"),
           py::arg("on_host"), py::arg("name"), py::arg("keeps_weights"), py::arg("caches_experts"),
           py::arg("expects_batches"));
  py::class_<Block>(module, "Block")
      .def(py::init<size_t, std::string, std::vector<size_t>, double, Access, size_t>())
      .def_readwrite("layer", &Block::layer)
      .def_readwrite("has_pieces", &Block::has_pieces)
      .def_readwrite("parts", &Block::parts)
      .def_readwrite("is_stage", &Block::is_stage);
  py::class_<SlotSizes>(module, "SlotSizes")
      .def_readonly("dense_bytes", &SlotSizes::dense_bytes)
      .def_readonly("expert_bytes", &SlotSizes::expert_bytes)
      .def_readonly("cached_experts", &SlotSizes::cached_experts);
  py::class_<OffloadPlan::Unit>(module, "PlannedUnit")
      .def_readonly("weights", &OffloadPlan::Unit::weights)
      .def_readonly("access", &OffloadPlan::Unit::access)
      .def_readonly("rows", &OffloadPlan::Unit::rows)
      .def_readonly("on_disk", &OffloadPlan::Unit::on_disk);
  py::class_<OffloadPlan>(module, "OffloadPlan")
      .def_readonly("units", &OffloadPlan::units)
      .def_readonly("units_of", &OffloadPlan::units_of)
      .def_readonly("slots", &OffloadPlan::slots)
      .def_readonly("spare_host_bytes", &OffloadPlan::spare_host_bytes);
  module.def("plan_offload", [](std::vector<core::BudgetItem> weights, const std::vector<Block>& blocks,
                                const Budgets& budgets) { return plan_offload(std::move(weights), blocks, budgets); });
}

}  // namespace ferry::python
