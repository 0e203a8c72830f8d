#pragma once

#include <torch/library.h>

namespace ferry::sim {

// Registers the operators, and the forms of operators, that torch uses only on CUDA and the CPU has no kernel for.
void register_cuda_only(torch::Library& aten, torch::Library& autograd);

}  // namespace ferry::sim
