#pragma once

#include "python/walk/tree.h"

namespace ferry::python {

// Warns, once per class and process, if the leaf at `edge` holds a tensor that is not on `device`. The search is
// bounded, so a tensor that lies very deep, or late in a long list, may go unnoticed.
void warn_if_tensors_stay_behind(const Tree& tree, uint32_t edge, c10::Device device);

// Warns, once per class and process, that a snapshot holds the object at `edge` itself, and not a copy.
void warn_if_not_preserved(const Tree& tree, uint32_t edge, bool registering_helps);

}  // namespace ferry::python
