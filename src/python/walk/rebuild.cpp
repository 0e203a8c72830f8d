// Rebuilds the containers of a tree around the moved tensors.
//
// A constructor or a `__setitem__` may validate, convert or count, so a container is rebuilt without running code of
// its class: an empty instance of its built-in base is filled with the items, and then the attributes are set directly.
// Only a class that keeps state where the walk cannot see it is constructed.
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "core/runtime/profiler_scope.h"
#include "python/walk/tree.h"

namespace ferry::python {
namespace {

// Whether `got` has the same keys as `wanted`, and its tensors are on the same devices. It looks into dicts, lists and
// tuples only.
bool has_same_keys_and_devices(py::handle got, py::handle wanted) {
  if (got.is(wanted)) return true;
  if (THPVariable_Check(wanted.ptr()))
    return THPVariable_Check(got.ptr()) && got.attr("device").equal(wanted.attr("device"));
  if (PyDict_CheckExact(wanted.ptr())) {
    return py::list(py::object(got.attr("keys")())).equal(py::list(wanted.attr("keys")())) &&
           has_same_keys_and_devices(py::list(got.attr("values")()), py::list(wanted.attr("values")()));
  }
  if (!PyList_CheckExact(wanted.ptr()) && !PyTuple_CheckExact(wanted.ptr())) return true;
  const size_t count = py::len(wanted);
  for (size_t index = 0; index < count; ++index) {
    if (!has_same_keys_and_devices(py::object(got[py::int_(index)]), py::object(wanted[py::int_(index)]))) return false;
  }
  return true;
}

// A slot with a special name, such as `__pydantic_fields_set__`, keeps the books of one instance. If two shared the set
// or dict in it, assigning to a field of the result would change the input.
py::object unshared(py::handle key, const py::object& value) {
  const bool is_table = Py_IS_TYPE(value.ptr(), &PySet_Type) || PyDict_CheckExact(value.ptr());
  if (!is_table || !Py_IS_TYPE(key.ptr(), &PyMemberDescr_Type)) return value;
  return attribute_name(key).cast<std::string_view>().starts_with("__") ? value.attr("copy")() : value;
}

class Builder {
 public:
  explicit Builder(const Tree& tree) : tree_(tree) {}

  // The moved object at the end of `edge`, or the original if that has not changed.
  const py::object& value_of(const Edge& edge) const {
    const py::object* result = nullptr;
    if (edge.target.is == Target::Is::Tensor) result = &tree_.tensors[edge.target.index].result;
    if (edge.target.is == Target::Is::Node) result = &tree_.nodes[edge.target.index].result;
    return result != nullptr && *result ? *result : edge.value;
  }

  bool has_changed(std::span<const Edge> edges) const {
    return std::ranges::any_of(edges, [this](const Edge& edge) { return !value_of(edge).is(edge.value); });
  }

  std::span<const Edge> items(const Node& node) const { return between(node.first_item, node.first_attribute); }
  std::span<const Edge> attributes(const Node& node) const { return between(node.first_attribute, node.end); }

  py::object build(const Node& node) const {
    const ClassInfo& info = *node.info;
    if (node.kind == Kind::Opened) {
      py::list parts = sequence(node, &PyList_Type);
      for (const Edge& kept : attributes(node)) parts.append(value_of(kept));
      return node.context(parts);
    }
    if (node.kind == Kind::TensorSubclass) return with_attributes(node, value_of(items(node)[0]));
    if (node.kind == Kind::Mapping && (node.hides_items || info.native == nullptr))
      return mapping_with_hidden_items(node);
    return with_attributes(node, info.native != nullptr ? without_constructor(node) : constructed(node));
  }

 private:
  std::span<const Edge> between(uint32_t first, uint32_t end) const {
    return {tree_.edges.data() + first, end - first};
  }

  static py::object empty_instance(const ClassInfo& info) {
    return checked(info.native->tp_new(info.python_type(), py::tuple().ptr(), nullptr));
  }

  // The node's items as an instance of `type`, which is list, tuple or a subclass of tuple.
  py::object sequence(const Node& node, PyTypeObject* type) const {
    const auto count = static_cast<Py_ssize_t>(items(node).size());
    py::object made = checked(type == &PyList_Type ? PyList_New(count) : PyTuple_New(count));
    PyObject** elements = PySequence_Fast_ITEMS(made.ptr());
    for (const Edge& edge : items(node)) *elements++ = value_of(edge).inc_ref().ptr();
    if (Py_IS_TYPE(made.ptr(), type)) return made;
    return checked(PyTuple_Type.tp_new(type, py::make_tuple(made).ptr(), nullptr));
  }

  py::object filled(py::object dict, const Node& node, int (*set_item)(PyObject*, PyObject*, PyObject*)) const {
    for (const Edge& edge : items(node)) checked(set_item(dict.ptr(), edge.key.ptr(), value_of(edge).ptr()));
    return dict;
  }

  py::object plain_dict(const Node& node) const {
    return filled(checked(presized_dict(static_cast<Py_ssize_t>(items(node).size()))), node, PyDict_SetItem);
  }

  // An instance of the node's class, with its items and no attributes yet.
  py::object without_constructor(const Node& node) const {
    const ClassInfo& info = *node.info;
    const bool is_builtin = info.native == info.python_type();
    switch (node.kind) {
      case Kind::Tuple:
        return sequence(node, info.python_type());
      case Kind::List: {
        if (is_builtin) return sequence(node, &PyList_Type);
        py::object list = empty_instance(info);
        checked(PyList_SetSlice(list.ptr(), 0, 0, sequence(node, &PyList_Type).ptr()));
        return list;
      }
      case Kind::Deque: {
        py::object deque = empty_instance(info);
        checked(info.native->tp_init(deque.ptr(), py::make_tuple(sequence(node, &PyList_Type), node.context).ptr(),
                                     nullptr));
        return deque;
      }
      case Kind::Dict:
        return info.python_type() == &PyDict_Type ? plain_dict(node)
                                                  : filled(empty_instance(info), node, PyDict_SetItem);
      case Kind::OrderedDict:
        return filled(empty_instance(info), node, PyODict_SetItem);
      default:
        return empty_instance(info);
    }
  }

  // For a class with state that only its C code knows, such as torch.return_types.max.
  py::object constructed(const Node& node) const {
    if (node.kind == Kind::Dataclass || node.kind == Kind::UserDict) return node.context;
    return node.info->type(is_mapping(node.kind) ? plain_dict(node) : sequence(node, &PyList_Type));
  }

  // A custom mapping whose items were not found among its attributes is one of two kinds:
  //  1. It computes the items from its attributes. Then a copy with the moved attributes is right.
  //  2. It stores them where the walk does not look. Then only `cls(dict of moved items)` can make one.
  // The first is tried first, because constructing a mapping of that kind would apply its computation twice. Either
  // result is accepted only if it shows the moved items.
  py::object mapping_with_hidden_items(const Node& node) const {
    const py::object entries = plain_dict(node);
    const auto attempt = [&entries](const auto& make) {
      try {
        if (py::object mapping = make(); has_same_keys_and_devices(py::dict(mapping), entries)) return mapping;
      } catch (const py::error_already_set& error) {
        if (!error.matches(PyExc_Exception)) throw;
      }
      return py::object();
    };
    if (node.info->native != nullptr && has_changed(attributes(node)) && leads_to_movables(attributes(node))) {
      if (py::object mapping = attempt([&] { return with_attributes(node, empty_instance(*node.info)); }))
        return mapping;
    }
    py::object mapping = attempt([&] { return node.info->type(entries); });
    const char* name = node.info->python_type()->tp_name;
    TORCH_CHECK_TYPE(mapping, "Cannot rebuild a ", name, ": its attributes do not hold its items, and ", name,
                     "(dict) does not make one. Describe it with torchferry.register");
    for (const Edge& edge : attributes(node)) {
      const py::object& value = value_of(edge);
      // An attribute that the constructor has set may hold the new items, so only a scalar one is overwritten.
      if (is_scalar(Py_TYPE(value.ptr())) || !py::hasattr(mapping, attribute_name(edge.key)))
        set_attribute(mapping, edge.key, value);
    }
    return mapping;
  }

  bool leads_to_movables(std::span<const Edge> edges) const {
    return std::ranges::any_of(edges, [this](const Edge& edge) { return tree_.leads_to_movables(edge); });
  }

  py::object with_attributes(const Node& node, py::object object) const {
    if (node.is_own_dict) checked(PyObject_GenericSetDict(object.ptr(), object.ptr(), nullptr));
    for (const Edge& edge : attributes(node)) set_attribute(object, edge.key, unshared(edge.key, value_of(edge)));
    return object;
  }

  const Tree& tree_;
};

// Whether the policy wants a new container even though nothing in it has moved.
bool must_copy(const Node& node, const Policy& policy) {
  if (node.is_stale) return true;
  if (policy.copies == Policy::Copies::None || node.kind == Kind::Tuple || node.kind == Kind::TensorSubclass)
    return false;
  return policy.copies == Policy::Copies::All || node.first_item < node.first_attribute;
}

}  // namespace

py::object rebuild(Tree& tree, const Policy& policy) {
  const core::ProfilerScope scope("ferry::rebuild");
  const Builder builder(tree);
  for (const uint32_t index : tree.bottom_up) {
    Node& node = tree.nodes[index];
    if (node.kind == Kind::OwnTo || node.cannot_be_copied()) continue;
    const bool is_mapping_without_movables = node.kind == Kind::Mapping && !node.has_movables;
    if ((is_mapping_without_movables || !must_copy(node, policy)) && !builder.has_changed(builder.items(node)) &&
        !builder.has_changed(builder.attributes(node))) {
      continue;
    }
    try {
      node.result = builder.build(node);
    } catch (const std::exception&) {
      rethrow_with_path(tree, node.edge);
    }
  }
  return builder.value_of(tree.edges[0]);
}

void release_sources(Tree& tree, c10::function_ref<bool(size_t)> replaces_tensor) {
  const auto release = [&](Edge& edge) {
    const Target target = edge.target;
    const bool replaced = (target.is == Target::Is::Tensor && replaces_tensor(target.index)) ||
                          (target.is == Target::Is::Node && tree.nodes[target.index].replaced);
    if (replaced) edge.value = py::object();
    return replaced;
  };
  for (const uint32_t index : tree.bottom_up) {
    Node& node = tree.nodes[index];
    for (uint32_t edge = node.first_item; edge < node.end; ++edge) node.replaced |= release(tree.edges[edge]);
  }
  release(tree.edges[0]);
}

}  // namespace ferry::python
