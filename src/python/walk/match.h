#pragma once

#include "python/walk/tree.h"

namespace ferry::python {

// The leaves of `source`, each with the tensor at the same path of `out`, and the edge of `source` that leads to it.
struct Matches {
  std::vector<core::Leaf> leaves;
  std::vector<uint32_t> edges;
};

// Throws a ValueError with the path unless both trees have their tensors at the same paths.
Matches match_tensors(const Tree& source, const Tree& out);

}  // namespace ferry::python
