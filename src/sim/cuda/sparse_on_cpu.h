#pragma once

#include <torch/library.h>

namespace ferry::sim {

// Registers the CPU's kernels for the operators that compute with sparse CUDA tensors. `layout` is kSparse, or
// kSparseCsr for all compressed layouts, and `aten` is the library for its dispatch key.
void register_sparse_on_cpu(torch::Library& aten, at::Layout layout);

}  // namespace ferry::sim
