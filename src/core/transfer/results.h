#pragma once

#include <ATen/core/Tensor.h>

#include <limits>
#include <span>

#include "core/transfer/plan.h"

namespace ferry::core {

inline constexpr size_t kNoLeaf = std::numeric_limits<size_t>::max();

// Where a transfer's results go, and which leaf is in hand, so that the caller can name it after an error.
struct Results {
  std::span<at::Tensor> tensors;
  size_t& current_leaf;

  at::Tensor& of(const Item& item) const {
    current_leaf = item.leaf;
    return tensors[item.leaf];
  }
};

}  // namespace ferry::core
