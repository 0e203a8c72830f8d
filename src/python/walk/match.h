#pragma once

#include "python/walk/tree.h"

namespace ferry::python {

// What makes `out` equal to a moved `source`.
struct Matches {
  // An item or an attribute of `out` that is to get a value which does not move.
  struct Assignment {
    py::handle container;
    py::object key;
    py::object value;
    bool is_attribute;
  };

  // Carries out the assignments, without running code of the containers' classes.
  void assign() const;

  std::vector<core::Leaf> leaves;  // of `source`, each with the tensor at the same path of `out`
  std::vector<uint32_t> edges;     // of `source`, one per leaf
  std::vector<Assignment> assignments;
  std::vector<py::object> moved;  // owns the leaves that are in neither tree
};

// Gives what `to` would give for one tensor.
using MoveTensor = c10::function_ref<py::object(py::handle, at::ScalarType)>;

// Throws a ValueError with the path unless both trees have their tensors at the same paths, and `out` has or can take
// the other values. The result borrows from both trees.
Matches match_trees(const Tree& source, const Tree& out, MoveTensor move);

}  // namespace ferry::python
