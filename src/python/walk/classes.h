// Classifies a class for the walk, and reads and writes an instance's attributes without running code of its class.
#pragma once

#include <c10/util/FunctionRef.h>

#include <vector>

#include "python/private_cpython.h"
#include "python/request.h"

namespace ferry::python {

enum class Kind : uint8_t {
  Leaf,
  OwnTo,           // moved by its own `to`
  Tensor,          // comes back as a plain tensor
  TensorSubclass,  // ordinary data that keeps its class and attributes
  ForeignTensor,   // moved by Python's Tensor.to
  Opened,          // taken apart by a rule's opener; never the kind of a class
  // Containers. Each may have attributes beside its items.
  List,
  Tuple,
  Deque,
  Dict,
  OrderedDict,
  Mapping,    // any other, seen through its methods
  UserDict,   // its items are the attribute `data`
  Dataclass,  // or a class with Handling::Attributes; it has only attributes
};

constexpr bool is_mapping(Kind kind) { return kind >= Kind::Dict && kind <= Kind::UserDict; }

// Note [Rules]
// The walk knows Python's own containers and torch's tensors, and nothing else. About any other class it asks its
// policy's `rule_for(cls, is_leaf)`, once per walk. That answers None, which leaves the class to the walk, or
// (handling, opener). `_support/rules.py` gives the types.
enum class Handling : uint8_t {
  Opaque,      // a leaf, with no warning of the tensors in it
  OwnTo,       // its own `to` moves it
  Container,   // entered by its structure, despite its own `to` or `__torch_function__`
  Attributes,  // the same, and its attributes are entered even if it is no container
  Open,        // its opener takes each instance apart
  OpenByUser,  // the same, but that may run the user's code
};

struct ClassInfo {
  Kind kind = Kind::Leaf;
  py::object type{};
  // The built-in class whose `__new__` makes a blank instance. Null if a class written in C adds state of its own.
  PyTypeObject* native = nullptr;
  bool has_attributes = false;
  bool overrides_to = false;
  bool may_hide_tensors = false;    // a leaf whose attributes may hold some
  std::vector<py::object> slots{};  // member descriptors
  py::object fields{};              // a named tuple's
  py::object opener{};              // if it answers None, `kind` holds
  bool opener_runs_user_code = false;

  PyTypeObject* python_type() const { return reinterpret_cast<PyTypeObject*>(type.ptr()); }
};

// Looks up the standard classes. Call it once, before the others.
void init_classes();

// The functions of the Python package that torchferry's own policy calls.
struct NativeRules {
  py::object rule_for;
  py::object move_by_own_to;      // (object, device)
  py::object snapshot_by_own_to;  // the same for a Sink
};
NativeRules& native_rules();

// Whether instances of exactly this class are leaves under every policy.
inline bool is_scalar(PyTypeObject* type) {
  return type == &PyLong_Type || type == &PyUnicode_Type || type == &PyFloat_Type || type == Py_TYPE(Py_None) ||
         type == &PyBool_Type || type == &PyBytes_Type;
}

// The description of exactly list, tuple, dict or torch.Tensor; null for any other class.
const ClassInfo* builtin_class(PyTypeObject* type);

ClassInfo classify(PyTypeObject* type, const Policy& policy);

// Calls `visit(key, value)` for each attribute. The key is a name, or a slot's descriptor. `visit` runs no Python code.
void for_each_attribute(py::handle object, const ClassInfo& info, c10::function_ref<void(PyObject*, PyObject*)> visit);
// Calls `visit` with what each filled slot holds, for an object of any class.
void for_each_slot_value(PyObject* object, c10::function_ref<void(PyObject*)> visit);
// Whether an instance may have items or attributes, and is data rather than code or a constant.
bool may_hold_data(PyTypeObject* type);
void set_attribute(py::handle object, py::handle key, py::handle value);
py::handle attribute_name(py::handle key);

}  // namespace ferry::python
