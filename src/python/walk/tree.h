// A Python object taken apart into its tensors and a flat description of the containers around them. Tensors and
// objects with their own `to` are called movables.
#pragma once

#include <limits>
#include <memory>

#include "python/walk/classes.h"

namespace ferry::python {

// What an edge leads to.
struct Target {
  enum class Is : uint8_t { Inert, Tensor, Node };

  Is is = Is::Inert;
  uint32_t index = 0;
};

// An item or an attribute of a container. The tree owns a reference to it, so the tree stays valid if another thread or
// a custom `to` changes the container.
struct Edge {
  py::object key;  // null in a sequence
  py::object value;
  Target target{};
};

// A container, a tensor subclass with its attributes, or an object with its own `to`.
struct Node {
  const ClassInfo* info;
  Kind kind;
  uint32_t edge;  // the first one that led here
  // Its edges are consecutive in the tree: first the items, then the attributes.
  uint32_t first_item = 0;
  uint32_t first_attribute = 0;
  uint32_t end = 0;
  int height = 0;             // the levels of containers in it, plus one; 0 while its edges are being visited
  bool has_movables = false;  // it is a movable, or one lies somewhere below
  bool is_own_dict = false;   // self.__dict__ = self
  bool hides_items = false;   // a mapping whose attributes do not hold its items
  bool is_stale = false;      // its opener wants it rebuilt even if nothing in it moves
  bool replaced = false;      // it will be rebuilt, and the tree has let go of the original
  py::object context{};       // what else rebuilding needs: see children.cpp
  py::object constants{};     // the values in its context, if an opener has taken it apart
  py::object result{};

  // A custom mapping without movables can be copied only through its attributes. That is impossible for a class written
  // in C, and unsafe for one with a `__del__`, which might close a file that the copy and the original share.
  bool cannot_be_copied() const {
    return kind == Kind::Mapping && !has_movables &&
           (info->native == nullptr || info->python_type()->tp_finalize != nullptr);
  }
};

struct TensorSlot {
  uint32_t edge;
  const ClassInfo* info;
  bool foreign;  // its own `Tensor.to` moves it, and not the engine
  bool stays;    // it is cloned where it is; such a tensor is foreign too
  py::object result{};
};

struct Tree {
  static constexpr uint32_t kNoEdge = std::numeric_limits<uint32_t>::max();

  c10::SmallVector<Edge, 8> edges;  // the first is the root
  c10::SmallVector<Node, 2> nodes;
  c10::SmallVector<uint32_t, 2> bottom_up;  // nodes, each after those below it
  c10::SmallVector<TensorSlot, 4> tensors;
  c10::SmallVector<core::Leaf, 4> leaves;  // one for each of `tensors`
  std::vector<std::unique_ptr<ClassInfo>> classes;

  bool leads_to_movables(const Edge& edge) const {
    const Target target = edge.target;
    return target.is == Target::Is::Tensor || (target.is == Target::Is::Node && nodes[target.index].has_movables);
  }
};

// Walks `root` into an empty tree.
void flatten(py::handle root, const Request& request, Tree& tree);

// The object that the tree stands for, with each result in its original's place. Call it once.
py::object rebuild(Tree& tree, const Policy& policy);

// Drops the references to the tensors that will be replaced and to the containers around them, so that a pending
// transfer keeps no source alive.
void release_sources(Tree& tree, c10::function_ref<bool(size_t)> replaces_tensor);

// Such as batch['targets'][3].boxes
std::string path_to(const Tree& tree, uint32_t edge);

// Throws the current exception as a Python exception that names the path to `edge`.
[[noreturn]] void rethrow_with_path(const Tree& tree, uint32_t edge);

}  // namespace ferry::python
