// Every call into CPython's private API. Look here first when a new release of Python breaks the build.
#pragma once

#include <Python.h>

#include <bit>

// The interpreter's frames are read from its private structs, whose layout is known for these builds.
#if PY_VERSION_HEX < 0x030F0000 && !defined(Py_GIL_DISABLED)
#define FERRY_READS_FRAMES
#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif
#undef Py_BUILD_CORE
#endif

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

// Calls `visit` with the code object and the bytecode offset of each of the calling thread's frames, innermost first.
// It needs no GIL and changes no reference count. On an unknown Python it visits nothing.
template <typename Visit>
void walk_frames([[maybe_unused]] const Visit& visit) {
  const PyThreadState* thread = PyGILState_GetThisThreadState();
  if (thread == nullptr) return;
#ifndef FERRY_READS_FRAMES
#elif PY_VERSION_HEX >= 0x030E0000
  for (auto* frame = thread->current_frame; frame != nullptr; frame = frame->previous) {
    if (frame->owner >= FRAME_OWNED_BY_INTERPRETER) continue;
    auto* code = std::bit_cast<PyCodeObject*>(frame->f_executable.bits & ~uintptr_t{3});  // Less the tag bits.
    if (PyCode_Check(code)) visit(code, PyUnstable_InterpreterFrame_GetLasti(frame));
  }
#elif PY_VERSION_HEX >= 0x030D0000
  for (auto* frame = thread->current_frame; frame != nullptr; frame = frame->previous) {
    if (!_PyFrame_IsIncomplete(frame)) visit(_PyFrame_GetCode(frame), PyUnstable_InterpreterFrame_GetLasti(frame));
  }
#elif PY_VERSION_HEX >= 0x030B0000
  for (auto* frame = thread->cframe->current_frame; frame != nullptr; frame = frame->previous) {
    if (!_PyFrame_IsIncomplete(frame)) visit(frame->f_code, 2 * _PyInterpreterFrame_LASTI(frame));
  }
#else
  for (auto* frame = thread->frame; frame != nullptr; frame = frame->f_back) visit(frame->f_code, 2 * frame->f_lasti);
#endif
}

}  // namespace ferry::python
