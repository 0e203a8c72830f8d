#include "python/walk/classes.h"

#include <structmember.h>
#include <torch/csrc/autograd/python_variable.h>

#include <array>

namespace ferry::python {
namespace {

// Never destroyed: threads may still walk while the interpreter shuts down.
struct Known {
  py::object collections = py::module_::import("collections");
  py::object deque = collections.attr("deque");
  py::object default_dict = collections.attr("defaultdict");
  py::object user_dict = collections.attr("UserDict");
  py::object mapping = py::module_::import("collections.abc").attr("Mapping");
  py::object enumeration = py::module_::import("enum").attr("Enum");
  py::object simple_namespace = py::module_::import("types").attr("SimpleNamespace");
  py::object tensor = py::module_::import("torch").attr("Tensor");
  py::object to = checked(PyUnicode_InternFromString("to"));
  py::object torch_dispatch = checked(PyUnicode_InternFromString("__torch_dispatch__"));
  py::object torch_function = checked(PyUnicode_InternFromString("__torch_function__"));
  py::object dataclass_fields = checked(PyUnicode_InternFromString("__dataclass_fields__"));
  py::object fields = checked(PyUnicode_InternFromString("_fields"));
  NativeRules rules;

  ClassInfo list = exact(Kind::List, &PyList_Type);
  ClassInfo tuple = exact(Kind::Tuple, &PyTuple_Type);
  ClassInfo dict = exact(Kind::Dict, &PyDict_Type);
  ClassInfo plain_tensor = exact(Kind::Tensor, as_type(tensor));

  static PyTypeObject* as_type(py::handle type) { return reinterpret_cast<PyTypeObject*>(type.ptr()); }
  static ClassInfo exact(Kind kind, PyTypeObject* type) {
    return {
        .kind = kind, .type = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(type)), .native = type};
  }
};

Known* known = nullptr;

bool derives(PyTypeObject* type, py::handle base) { return PyType_IsSubtype(type, Known::as_type(base)) != 0; }

PyObject* defined(PyTypeObject* type, py::handle name) { return class_attribute(type, name.ptr()); }

bool is_method(PyObject* attribute) {
  if (attribute == nullptr) return false;
  if (PyCallable_Check(attribute) != 0) return true;
  // A descriptor such as functools.partialmethod is a method too. One with a setter slot is a field or a property.
  return Py_TYPE(attribute)->tp_descr_get != nullptr && Py_TYPE(attribute)->tp_descr_set == nullptr;
}

bool is_written_in_python(PyTypeObject* type) {
  return type->tp_dealloc == Known::as_type(known->user_dict)->tp_dealloc;
}

PyTypeObject* native_base(PyTypeObject* type) {
  while (is_written_in_python(type)) type = type->tp_base;
  const std::array understood{&PyBaseObject_Type,
                              &PyList_Type,
                              &PyTuple_Type,
                              &PyDict_Type,
                              &PyODict_Type,
                              Known::as_type(known->default_dict),
                              Known::as_type(known->deque),
                              Known::as_type(known->simple_namespace)};
  return std::ranges::find(understood, type) != understood.end() ? type : nullptr;
}

py::tuple bases_of(PyTypeObject* type) { return py::reinterpret_borrow<py::tuple>(type->tp_mro); }

std::vector<py::object> slots_of(PyTypeObject* type) {
  std::vector<py::object> slots;
  for (const py::handle base : bases_of(type)) {
    PyTypeObject* owner = Known::as_type(base);
    if (base.is(known->default_dict)) slots.emplace_back(base.attr("default_factory"));
    if (!is_written_in_python(owner) || owner->tp_members == nullptr) continue;
    for (const PyMemberDef* member = owner->tp_members; member->name != nullptr; ++member) {
      PyObject* descriptor = member->type == T_OBJECT_EX ? PyDict_GetItemString(owner->tp_dict, member->name) : nullptr;
      if (descriptor != nullptr && Py_IS_TYPE(descriptor, &PyMemberDescr_Type)) {
        slots.push_back(py::reinterpret_borrow<py::object>(descriptor));
      }
    }
  }
  return slots;
}

bool overrides(PyTypeObject* tensor_type, py::handle name) {
  return defined(tensor_type, name) != defined(Known::as_type(known->tensor), name);
}

Kind tensor_kind(PyTypeObject* type) {
  if (THPVariable_CheckTypeExact(type)) return Kind::Tensor;
  // Subclasses of Parameter, such as the uninitialized one, have rules of their own for what `to` returns.
  const bool is_foreign =
      overrides(type, known->to) || overrides(type, known->torch_dispatch) || derives(type, ParameterClass);
  return is_foreign ? Kind::ForeignTensor : Kind::TensorSubclass;
}

// The kind of a class if its own `to` and `__torch_function__` are left aside.
Kind structural_kind(PyTypeObject* type, const Policy& policy) {
  if (derives(type, known->tensor)) return tensor_kind(type);
  if (derives(type, known->enumeration)) return Kind::Leaf;
  if (PyType_FastSubclass(type, Py_TPFLAGS_LIST_SUBCLASS)) return Kind::List;
  if (PyType_FastSubclass(type, Py_TPFLAGS_TUPLE_SUBCLASS)) return Kind::Tuple;
  if (PyType_IsSubtype(type, &PyODict_Type) != 0) return Kind::OrderedDict;
  if (PyType_FastSubclass(type, Py_TPFLAGS_DICT_SUBCLASS)) return Kind::Dict;
  if (policy.deques && derives(type, known->deque)) return Kind::Deque;
  if (policy.all_mappings) {
    if (derives(type, known->user_dict)) return Kind::UserDict;
    const int is_mapping = PyObject_IsSubclass(reinterpret_cast<PyObject*>(type), known->mapping.ptr());
    checked(is_mapping);
    if (is_mapping != 0) return Kind::Mapping;
  }
  return policy.native && defined(type, known->dataclass_fields) != nullptr ? Kind::Dataclass : Kind::Leaf;
}

Kind default_kind(PyTypeObject* type, Kind structure, const Policy& policy) {
  if (structure == Kind::TensorSubclass)
    return overrides(type, known->torch_function) ? Kind::ForeignTensor : structure;
  if (structure == Kind::Tensor || structure == Kind::ForeignTensor) return structure;
  return policy.native && is_method(defined(type, known->to)) ? Kind::OwnTo : structure;
}

void apply_rule(const py::tuple& rule, Kind structure, ClassInfo& info) {
  switch (const auto handling = rule[0].cast<Handling>()) {
    case Handling::Opaque:
      info.kind = Kind::Leaf;
      break;
    case Handling::OwnTo:
      info.kind = Kind::OwnTo;
      break;
    case Handling::Container:
      info.kind = structure;
      break;
    case Handling::Attributes:
      info.kind = structure == Kind::Leaf ? Kind::Dataclass : structure;
      break;
    case Handling::Open:
    case Handling::OpenByUser:
      info.opener = rule[1];
      info.opener_runs_user_code = handling == Handling::OpenByUser;
  }
}

}  // namespace

void init_classes() { known = new Known; }

NativeRules& native_rules() { return known->rules; }

const ClassInfo* builtin_class(PyTypeObject* type) {
  for (const ClassInfo* info : {&known->plain_tensor, &known->dict, &known->list, &known->tuple}) {
    if (type == info->native) return info;
  }
  return nullptr;
}

ClassInfo classify(PyTypeObject* type, const Policy& policy) {
  ClassInfo info{.type = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(type))};
  const Kind structure = structural_kind(type, policy);
  info.kind = default_kind(type, structure, policy);
  info.overrides_to = structure == Kind::ForeignTensor && overrides(type, known->to);
  const py::object rule =
      (policy.rule_for ? policy.rule_for : known->rules.rule_for)(info.type, info.kind == Kind::Leaf);
  if (rule.is_none()) {
    info.may_hide_tensors = policy.native && info.kind == Kind::Leaf && may_hold_data(type);
  } else {
    apply_rule(rule, structure, info);
  }
  if (info.kind < Kind::List && info.kind != Kind::TensorSubclass) return info;

  info.native = native_base(type);
  info.slots = slots_of(type);
  info.has_attributes = true;
  if (PyObject* fields = defined(type, known->fields); info.kind == Kind::Tuple && fields && PyTuple_Check(fields)) {
    info.fields = py::reinterpret_borrow<py::object>(fields);
  }
  return info;
}

void for_each_attribute(py::handle object, const ClassInfo& info, c10::function_ref<void(PyObject*, PyObject*)> visit) {
  for (const py::object& slot : info.slots) {
    PyObject* value = Py_TYPE(slot.ptr())->tp_descr_get(slot.ptr(), object.ptr(), info.type.ptr());
    if (value == nullptr) {
      PyErr_Clear();  // the slot is empty
    } else {
      visit(slot.ptr(), checked(value).ptr());
    }
  }
  PyObject* dict = instance_dict(object.ptr());
  if (dict == nullptr || dict == object.ptr()) return;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value) != 0;) visit(key, value);
}

void for_each_slot_value(PyObject* object, c10::function_ref<void(PyObject*)> visit) {
  for (PyTypeObject* type = Py_TYPE(object); is_written_in_python(type); type = type->tp_base) {
    for (const PyMemberDef* member = type->tp_members; member != nullptr && member->name != nullptr; ++member) {
      if (member->type != T_OBJECT_EX) continue;
      if (PyObject* value = *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + member->offset))
        visit(value);
    }
  }
}

bool may_hold_data(PyTypeObject* type) {
  if (PyType_FastSubclass(type, Py_TPFLAGS_LIST_SUBCLASS | Py_TPFLAGS_TUPLE_SUBCLASS | Py_TPFLAGS_DICT_SUBCLASS)) {
    return true;
  }
  const bool is_code = PyType_FastSubclass(type, Py_TPFLAGS_TYPE_SUBCLASS) || type == &PyFunction_Type ||
                       PyType_IsSubtype(type, &PyModule_Type) != 0;
  return (is_written_in_python(type) || type->tp_dictoffset != 0) && !is_code && !derives(type, known->enumeration);
}

void set_attribute(py::handle object, py::handle key, py::handle value) {
  if (Py_IS_TYPE(key.ptr(), &PyMemberDescr_Type)) {
    checked(Py_TYPE(key.ptr())->tp_descr_set(key.ptr(), object.ptr(), value.ptr()));
  } else {
    checked(PyDict_SetItem(checked(PyObject_GenericGetDict(object.ptr(), nullptr)).ptr(), key.ptr(), value.ptr()));
  }
}

py::handle attribute_name(py::handle key) {
  return Py_IS_TYPE(key.ptr(), &PyMemberDescr_Type) ? PyDescr_NAME(key.ptr()) : key;
}

}  // namespace ferry::python
