#pragma once

#include <ATen/core/Tensor.h>

#include <limits>
#include <span>

#include "core/transfer/plan.h"

namespace ferry::core {

inline constexpr size_t kNoLeaf = std::numeric_limits<size_t>::max();

// A transfer's results, one per leaf. It tracks the leaf that is being worked on, so that an error can name its path.
struct Results {
  std::span<at::Tensor> tensors;
  size_t& current_leaf;

  at::Tensor& of(const Item& item) const {
    current_leaf = item.leaf;
    return tensors[item.leaf];
  }
};

}  // namespace ferry::core
