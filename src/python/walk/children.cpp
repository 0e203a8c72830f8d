#include "python/walk/children.h"

namespace ferry::python {
namespace {

void add_edge(Tree& tree, py::handle key, py::handle value) {
  tree.edges.emplace_back(py::reinterpret_borrow<py::object>(key), py::reinterpret_borrow<py::object>(value));
}

// `sequence` is a list or a tuple. No Python code runs here, so it cannot change meanwhile.
void add_elements(Tree& tree, py::handle sequence, py::handle names = {}) {
  const Py_ssize_t count = PySequence_Fast_GET_SIZE(sequence.ptr());
  PyObject** elements = PySequence_Fast_ITEMS(sequence.ptr());
  const bool named = names && PyTuple_GET_SIZE(names.ptr()) == count;
  tree.edges.reserve(tree.edges.size() + count);
  for (Py_ssize_t index = 0; index < count; ++index) {
    add_edge(tree, named ? PyTuple_GET_ITEM(names.ptr(), index) : nullptr, elements[index]);
  }
}

void add_entries(Tree& tree, py::handle dict) {
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  tree.edges.reserve(tree.edges.size() + PyDict_GET_SIZE(dict.ptr()));
  for (Py_ssize_t position = 0; PyDict_Next(dict.ptr(), &position, &key, &value) != 0;) add_edge(tree, key, value);
}

void add_pairs(Tree& tree, py::handle pairs) {
  for (const py::handle pair : checked(PySequence_List(pairs.ptr()))) {
    const py::tuple both = checked(PySequence_Tuple(pair.ptr()));
    TORCH_CHECK_TYPE(both.size() == 2, "A mapping's items() must give pairs of a key and a value");
    add_edge(tree, both[0], both[1]);
  }
}

void add_opened(Tree& tree, Node& node) {
  const py::tuple parts = node.context;
  const py::object children = parts[0];
  node.context = parts[1];
  node.is_stale = parts[2].cast<bool>();
  node.constants = parts[3];
  if (PyDict_Check(children.ptr())) return add_entries(tree, children);
  add_elements(tree, py::list(children));
}

// Reads through the built-in base class, since a subclass may show other items than it stores. The node's context
// becomes a deque's maxlen, or a shallow copy of a dataclass or UserDict that has state in C.
void add_items(Tree& tree, Node& node, py::handle object) {
  switch (node.kind) {
    case Kind::List:
    case Kind::Tuple:
      return add_elements(tree, object, node.info->fields);
    case Kind::Dict:
      return add_entries(tree, object);
    case Kind::OrderedDict:
      return add_pairs(tree, py::handle(reinterpret_cast<PyObject*>(&PyODict_Type)).attr("items")(object));
    case Kind::Deque: {
      const py::object deque = py::module_::import("collections").attr("deque");
      node.context = deque.attr("maxlen").attr("__get__")(object);
      return add_elements(tree, py::list(deque.attr("__iter__")(object)));
    }
    case Kind::Mapping:
      return add_pairs(tree, object.attr("items")());
    case Kind::Opened:
      return add_opened(tree, node);
    case Kind::TensorSubclass:
      return add_edge(tree, {}, object);
    case Kind::Dataclass:
    case Kind::UserDict:
      if (node.info->native == nullptr) node.context = py::module_::import("copy").attr("copy")(object);
      return;
    default:
      return;
  }
}

}  // namespace

void add_children(Tree& tree, Node& node) {
  const py::handle object = tree.edges[node.edge].value;
  const auto position = [&tree] {
    TORCH_CHECK_VALUE(tree.edges.size() < Tree::kNoEdge, "The batch has too many items");
    return static_cast<uint32_t>(tree.edges.size());
  };
  const py::object kept = node.kind == Kind::Opened ? py::tuple(node.context)[4] : py::object();
  node.first_item = position();
  add_items(tree, node, object);
  node.first_attribute = position();
  if (kept && !kept.is_none()) add_pairs(tree, kept.attr("items")());
  if (node.info->has_attributes && node.kind != Kind::OwnTo && node.kind != Kind::Opened) {
    for_each_attribute(object, *node.info, [&tree](PyObject* key, PyObject* value) { add_edge(tree, key, value); });
    node.is_own_dict = instance_dict(object.ptr()) == object.ptr();
  }
  node.end = position();
}

}  // namespace ferry::python
