// Note [Frames without the GIL]
// Taking the GIL in the middle of an operator or a fault could deadlock: the thread may hold a lock that the GIL's
// owner is waiting for. But a thread's own frames stand still while it is in C++, and keep their code objects alive.
// So they are read in place, as faulthandler does, changing no reference count. That takes CPython's private structs.
#include "python/sim/python_stack.h"

#include <bit>
#include <deque>
#include <string>
#include <unordered_map>
#include <vector>

#include "sim/model/machine.h"

#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif
#undef Py_BUILD_CORE

namespace ferry::sim {
namespace {

// Calls `visit` with the code and the bytecode offset of each frame, from the innermost out.
template <typename Visit>
void walk_frames(PyThreadState* thread, const Visit& visit) {
#if PY_VERSION_HEX >= 0x030E0000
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

struct Frame {
  std::u32string file;
  int line;
  std::u32string function;
};

struct Sites {
  std::unordered_map<uint64_t, Site> by_hash;
  std::deque<std::vector<Frame>> stacks{1};
};

Sites& sites() {
  static auto* const all = new Sites;
  return *all;
}

std::u32string copy_text(PyObject* text) {
  std::u32string copy(PyUnicode_GET_LENGTH(text), U'\0');
  for (Py_ssize_t i = 0; i < std::ssize(copy); ++i) copy[i] = PyUnicode_READ_CHAR(text, i);
  return copy;
}

pybind11::str to_python(const std::u32string& text) {
  return pybind11::reinterpret_steal<pybind11::str>(
      PyUnicode_FromKindAndData(PyUnicode_4BYTE_KIND, text.data(), std::ssize(text)));
}

}  // namespace

Site find_python_site() {
  PyThreadState* thread = PyGILState_GetThisThreadState();
  if (thread == nullptr) return 0;
  // A dead code object's address may be taken by another, so more than that goes into the hash.
  uint64_t hash = 0;
  walk_frames(thread, [&](PyCodeObject* code, int offset) {
    for (const uint64_t part : {std::bit_cast<uintptr_t>(code), std::bit_cast<uintptr_t>(code->co_filename),
                                std::bit_cast<uintptr_t>(code->co_linetable),
                                (static_cast<uint64_t>(code->co_firstlineno) << 32U) + offset}) {
      hash = (std::rotl(hash, 23) ^ part) * 0x9E3779B97F4A7C15;
    }
  });
  if (hash == 0) return 0;
  const auto [entry, is_new] = sites().by_hash.try_emplace(hash, sites().stacks.size());
  if (is_new) {
    std::vector<Frame>& stack = sites().stacks.emplace_back();
    walk_frames(thread, [&](PyCodeObject* code, int offset) {
      stack.push_back({copy_text(code->co_filename), PyCode_Addr2Line(code, offset), copy_text(code->co_name)});
    });
  }
  return entry->second;
}

pybind11::list frames_of(Site site) {
  const std::vector<Frame>& stack = [&]() -> auto& {
    const Locked machine;
    return sites().stacks.at(site);
  }();
  pybind11::list frames;
  for (const Frame& frame : stack) {
    frames.insert(0, pybind11::make_tuple(to_python(frame.file), frame.line, to_python(frame.function)));
  }
  return frames;
}

}  // namespace ferry::sim
