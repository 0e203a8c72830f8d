#pragma once

#include "python/walk/tree.h"

namespace ferry::python {

// Appends the items and then the attributes of `node`'s object to the tree's edges, and notes their range in `node`.
void add_children(Tree& tree, Node& node);

}  // namespace ferry::python
