// The walk by itself, and the ways to give it rules.
#include "python/bindings.h"
#include "python/walk/tree.h"

namespace ferry::python {
namespace {

Policy drop_in_policy(py::object rule_for, bool deques, bool all_mappings, Policy::Copies copies, bool names_are_keys) {
  // The originals copy a repeated object each time, and nest as deep as Python's recursion lets them.
  return {.rule_for = std::move(rule_for),
          .native = false,
          .names_are_keys = names_are_keys,
          .deques = deques,
          .all_mappings = all_mappings,
          .keeps_identity = false,
          .copies = copies,
          .max_depth = 1000};
}

// Walks `object` as `to` does. An object that its own `to` would move is not entered.
Policy flatten_without_moving(py::handle object, py::handle skip_keys, Tree& tree) {
  Request request(skip_keys);
  flatten(object, request, tree);
  return request.policy;
}

py::list list_leaves(py::handle object, py::handle skip_keys) {
  Tree tree;
  flatten_without_moving(object, skip_keys, tree);
  py::list tensors;
  for (const TensorSlot& slot : tree.tensors) tensors.append(tree.edges[slot.edge].value);
  return tensors;
}

py::object map_leaves(py::handle object, py::handle function, py::handle skip_keys) {
  Tree tree;
  const Policy policy = flatten_without_moving(object, skip_keys, tree);
  for (TensorSlot& slot : tree.tensors) slot.result = function(tree.edges[slot.edge].value);
  return rebuild(tree, policy);
}

}  // namespace

void bind_walk(py::module_& module) {
  module.attr("MAX_DEPTH") = core::kMaxDepth;
  module.def("leaves", list_leaves, py::arg("obj"), py::arg("skip_keys") = py::none());
  module.def("map", map_leaves, py::arg("obj"), py::arg("function"), py::arg("skip_keys") = py::none());
  module.def("may_hold_data",
             [](const py::type& type) { return may_hold_data(reinterpret_cast<PyTypeObject*>(type.ptr())); });
  module.def("set_native_rules", [](py::object rule_for, py::object move, py::object snapshot) {
    native_rules() = {std::move(rule_for), std::move(move), std::move(snapshot)};
  });
  py::enum_<Handling>(module, "Handling")
      .value("OPAQUE", Handling::Opaque)
      .value("OWN_TO", Handling::OwnTo)
      .value("CONTAINER", Handling::Container)
      .value("ATTRIBUTES", Handling::Attributes)
      .value("OPEN", Handling::Open)
      .value("OPEN_BY_USER", Handling::OpenByUser);
  py::enum_<Policy::Copies>(module, "Copies")
      .value("NONE", Policy::Copies::None)
      .value("NON_EMPTY", Policy::Copies::NonEmpty)
      .value("ALL", Policy::Copies::All);
  py::class_<Policy>(module, "Policy")
      .def(py::init(&drop_in_policy), py::arg("rule_for"), py::kw_only(), py::arg("deques"), py::arg("all_mappings"),
           py::arg("copies"), py::arg("names_are_keys") = false);
}

}  // namespace ferry::python
