#pragma once

#include <ATen/core/Tensor.h>

#include <limits>
#include <span>

#include "core/transfer/plan.h"

namespace ferry::core {

inline constexpr size_t kNoLeaf = std::numeric_limits<size_t>::max();

// Where a transfer's results go, and which leaf is in hand, so that the caller can name it after an error.
struct Manifest {
  std::span<at::Tensor> results;
  size_t& culprit;

  at::Tensor& result_of(const Item& item) const {
    culprit = item.leaf;
    return results[item.leaf];
  }
};

}  // namespace ferry::core
