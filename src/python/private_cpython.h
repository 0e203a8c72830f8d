// Every call into CPython's private API. Look here first when a new release of Python breaks the build.
#pragma once

#include <Python.h>

namespace ferry::python {

// What the class or one of its bases defines under `name`, borrowed, or null. The metaclass has no say.
inline PyObject* class_attribute(PyTypeObject* type, PyObject* name) { return _PyType_Lookup(type, name); }

// The instance's own dict, borrowed, or null. The public getter would create one.
inline PyObject* instance_dict(PyObject* object) {
  PyObject** dict = _PyObject_GetDictPtr(object);
  return dict == nullptr ? nullptr : *dict;
}

// A new dict with room for `items`.
inline PyObject* presized_dict(Py_ssize_t items) { return _PyDict_NewPresized(items); }

}  // namespace ferry::python
