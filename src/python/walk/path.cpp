#include <algorithm>

#include "python/walk/tree.h"

namespace ferry::python {
namespace {

constexpr size_t kLongestPath = 300;

std::string text_of(PyObject* text) {
  const auto owned = py::reinterpret_steal<py::object>(text);
  const char* utf8 = owned ? PyUnicode_AsUTF8(text) : nullptr;
  PyErr_Clear();  // a key that cannot be printed must not hide the error that is being reported
  return utf8 == nullptr ? "?" : utf8;
}

std::string step_into(const Node& node, const Edge& edge, uint32_t index) {
  if (index >= node.first_attribute) {
    const std::string name = text_of(PyObject_Str(attribute_name(edge.key).ptr()));
    return node.kind == Kind::UserDict && name == "data" ? "" : "." + name;
  }
  if (node.kind == Kind::TensorSubclass) return "";
  if (node.kind == Kind::Tuple && edge.key) return "." + text_of(PyObject_Str(edge.key.ptr()));
  return "[" + (edge.key ? text_of(PyObject_Repr(edge.key.ptr())) : std::to_string(index - node.first_item)) + "]";
}

}  // namespace

std::string path_to(const Tree& tree, uint32_t edge) {
  std::string path;
  while (edge != 0) {
    const auto owner = std::find_if(tree.nodes.begin(), tree.nodes.end(),
                                    [edge](const Node& node) { return node.first_item <= edge && edge < node.end; });
    path.insert(0, step_into(*owner, tree.edges[edge], edge));
    edge = owner->edge;
  }
  if (path.size() <= kLongestPath) return "batch" + path;
  return "batch" + path.substr(0, std::min(path.rfind('[', kLongestPath), path.size())) + "...";
}

void rethrow_with_path(const Tree& tree, uint32_t edge) {
  if (edge == Tree::kNoEdge) throw;
  throw_with_remark(std::current_exception(), "at " + path_to(tree, edge));
}

}  // namespace ferry::python
