#include "python/walk/left_behind.h"

#include <torch/csrc/autograd/python_variable.h>

#include <unordered_map>

namespace ferry::python {
namespace {

constexpr size_t kMostObjects = 128;   // that one search looks into
constexpr Py_ssize_t kMostItems = 64;  // that it looks at in one container
constexpr Py_ssize_t kMostAttributes = 1024;

// A breadth-first search through attributes and built-in containers. It runs no Python code, so it borrows references.
class Search {
 public:
  explicit Search(c10::Device device) : device_(device) {}

  bool finds_tensor_in(PyObject* root) {
    queue_.push_back(root);
    for (size_t next = 0; next < queue_.size() && !found_; ++next) look_into(queue_[next]);
    return found_;
  }

 private:
  void look_into(PyObject* object) {
    if (PyList_Check(object) || PyTuple_Check(object)) {
      const Py_ssize_t count = std::min(PySequence_Fast_GET_SIZE(object), kMostItems);
      for (Py_ssize_t index = 0; index < count; ++index) meet(PySequence_Fast_GET_ITEM(object, index));
    } else if (PyDict_Check(object)) {
      meet_values(object, kMostItems);
    } else {
      for_each_slot_value(object, [this](PyObject* value) { meet(value); });
      if (PyObject* dict = instance_dict(object)) meet_values(dict, kMostAttributes);
    }
  }

  void meet_values(PyObject* dict, Py_ssize_t most) {
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; most-- > 0 && PyDict_Next(dict, &position, nullptr, &value) != 0;) meet(value);
  }

  void meet(PyObject* value) {
    PyTypeObject* type = Py_TYPE(value);
    if (is_scalar(type)) return;
    if (PyType_IsSubtype(type, reinterpret_cast<PyTypeObject*>(THPVariableClass)) != 0) {
      found_ |= THPVariable_Unpack(value).device() != device_;
    } else if (queue_.size() < kMostObjects && may_hold_data(type)) {
      queue_.push_back(value);
    }
  }

  const c10::Device device_;
  c10::SmallVector<PyObject*, 16> queue_;
  bool found_ = false;
};

// The classes that one kind of warning has been given for.
class ReportedClasses {
 public:
  bool has_class_of(py::handle object) const {
    const auto reported = classes_.find(Py_TYPE(object.ptr()));
    return reported != classes_.end() && reported->second().is(py::type::handle_of(object));
  }

  void warn_about(py::handle object, const std::string& message) {
    checked(PyErr_WarnEx(PyExc_UserWarning, message.c_str(), /*stack_level=*/2));
    classes_[Py_TYPE(object.ptr())] = py::weakref(py::type::handle_of(object));
  }

 private:
  // The references are weak, because a new class may get the address of one that has died.
  std::unordered_map<PyTypeObject*, py::weakref> classes_;
};

std::string class_name_of(py::handle object) { return py::str(py::type::handle_of(object).attr("__name__")); }

}  // namespace

void warn_if_tensors_stay_behind(const Tree& tree, uint32_t edge, c10::Device device) {
  static auto* const reported = new ReportedClasses;
  const py::handle object = tree.edges[edge].value;
  if (reported->has_class_of(object) || !Search(device).finds_tensor_in(object.ptr())) return;
  const std::string name = class_name_of(object);
  reported->warn_about(
      object,
      c10::str("The tensors in ", path_to(tree, edge), " stay where they are, because torchferry does not enter a ",
               name, ". Call torchferry.register(", name, ") to move them, or name the object's key in skip_keys."));
}

void warn_if_not_preserved(const Tree& tree, uint32_t edge, bool registering_helps) {
  static auto* const reported = new ReportedClasses;
  const py::handle object = tree.edges[edge].value;
  if (reported->has_class_of(object)) return;
  const std::string name = class_name_of(object);
  const std::string remedy =
      registering_helps ? c10::str(", or call torchferry.register(", name, ") to have its attributes copied") : "";
  reported->warn_about(
      object, c10::str("torchferry cannot take a snapshot of the ", name, " at ", path_to(tree, edge),
                       ", so a later change to that object will show in what is delivered. Pass a copy", remedy, "."));
}

}  // namespace ferry::python
