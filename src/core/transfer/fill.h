// Transfers into existing tensors, for leaves that have an `out`.
#pragma once

#include "core/transfer/results.h"

namespace ferry::core {

// Throws a ValueError, before anything is written, unless each leaf's `out` can take its moved values on `target`.
void check_outs(std::span<const Leaf> leaves, c10::Device target, size_t& current_leaf);

// Whether `out` is plain memory with its elements in the order that the moved `source` would have.
bool has_layout_for(const at::Tensor& out, const at::Tensor& source);

// The host waits for the caller's stream on each device whose queued copies may still read a pinned `out`.
void wait_for_readers_of_pinned_outs(std::span<const Leaf> leaves);

// Copies each defined result to its leaf's `out`, on the caller's stream, in few kernels. The host does not wait.
void fill_outs(std::span<const Leaf> leaves, c10::Device target, const Results& results);

}  // namespace ferry::core
