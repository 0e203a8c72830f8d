// Note [Frames without the GIL]
// Taking the GIL inside an operator or a signal handler could deadlock: the thread may hold a lock that the GIL's owner
// is waiting for. But a thread's own frames cannot change while it is in C++, and they keep their code objects alive.
// So the thread reads them in place, as faulthandler does.
#include "python/sim/python_stack.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include <bit>
#include <deque>
#include <string>
#include <unordered_map>
#include <vector>

#include "python/private_cpython.h"
#include "sim/model/machine.h"

namespace ferry::sim {
namespace {

struct Frame {
  std::u32string file;
  int line;
  std::u32string function;
};

struct Sites {
  std::unordered_map<uint64_t, Site> by_hash;
  std::deque<std::vector<Frame>> stacks{1};                      // By site, each from the innermost frame out.
  std::vector<std::pair<std::thread::id, Site>> backward_calls;  // Those that are running.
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

bool in_backward_pass() { return torch::autograd::get_current_graph_task_id() >= 0; }

// On one of autograd's own threads, the site of the backward() that started last. Elsewhere zero.
Site backward_site() {
  const auto& calls = sites().backward_calls;
  const auto is_mine = [](const auto& call) { return call.first == std::this_thread::get_id(); };
  return calls.empty() || !in_backward_pass() || std::ranges::any_of(calls, is_mine) ? 0 : calls.back().second;
}

}  // namespace

Site find_python_site() {
  const Site caller = backward_site();
  // A dead code object's address may be reused by another, so the hash covers more than the address.
  uint64_t hash = caller;
  python::walk_frames([&](PyCodeObject* code, int offset) {
    for (const uint64_t part : {std::bit_cast<uintptr_t>(code), std::bit_cast<uintptr_t>(code->co_filename),
                                std::bit_cast<uintptr_t>(code->co_linetable),
                                (static_cast<uint64_t>(code->co_firstlineno) << 32U) + offset}) {
      hash = (std::rotl(hash, 23) ^ part) * 0x9E3779B97F4A7C15;
    }
  });
  if (hash == caller) return caller;
  const auto [entry, is_new] = sites().by_hash.try_emplace(hash, sites().stacks.size());
  if (is_new) {
    std::vector<Frame>& stack = sites().stacks.emplace_back();
    python::walk_frames([&](PyCodeObject* code, int offset) {
      stack.push_back({copy_text(code->co_filename), PyCode_Addr2Line(code, offset), copy_text(code->co_name)});
    });
    stack.insert(stack.end(), sites().stacks[caller].begin(), sites().stacks[caller].end());
  }
  return entry->second;
}

pybind11::object call_backward(const pybind11::object& run, const pybind11::args& args,
                               const pybind11::kwargs& kwargs) {
  if (in_bad_fork() || in_backward_pass()) return run(*args, **kwargs);
  const auto self = std::this_thread::get_id();
  {
    const Locked machine;
    sites().backward_calls.emplace_back(self, find_python_site());
  }
  const auto leave = c10::make_scope_exit([&] {
    const Locked machine;
    std::erase_if(sites().backward_calls, [&](const auto& call) { return call.first == self; });
  });
  return run(*args, **kwargs);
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
