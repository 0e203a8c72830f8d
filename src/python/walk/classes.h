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
  Registered,
  Adapted,  // taken apart by an adapter; never the kind of a class
  // Containers. Each may have attributes beside its items.
  List,
  Tuple,
  Deque,
  Dict,
  OrderedDict,
  Mapping,    // any other, seen through its methods
  UserDict,   // its items are the attribute `data`
  Dataclass,  // or a class that was registered without functions; it has only attributes
};

constexpr bool is_mapping(Kind kind) { return kind >= Kind::Dict && kind <= Kind::UserDict; }

struct ClassInfo {
  Kind kind = Kind::Leaf;
  py::object type{};
  // The built-in class whose `__new__` makes a blank instance. Null if a class written in C adds state of its own.
  PyTypeObject* native = nullptr;
  bool has_attributes = false;
  bool overrides_to = false;
  bool is_registered = false;       // without functions
  bool may_hide_tensors = false;    // a leaf whose attributes may hold some
  std::vector<py::object> slots{};  // member descriptors
  py::object fields{};              // a named tuple's
  py::object flatten{};
  py::object unflatten{};
  py::object adapter{};  // for another library's batch: see `set_adapter_lookup`

  PyTypeObject* python_type() const { return reinterpret_cast<PyTypeObject*>(type.ptr()); }
};

// Looks up the standard classes. Call it once, before the others.
void init_classes();

// With None for both functions, the attributes of the class and of its subclasses are entered.
void register_class(py::handle type, py::object flatten, py::object unflatten);

// `lookup(cls)` is asked about each class that has its own `to`. It returns None, or a function of (object, device,
// whether the move is a snapshot) that answers as `Policy::adapter` does.
void set_adapter_lookup(py::object lookup);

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
