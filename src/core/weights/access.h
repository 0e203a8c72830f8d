#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace ferry::core {

// How much of a streamed weight one use needs. A row is an index of its first dimension.
enum class Access : uint8_t {
  Whole,
  Pieces,   // all rows, but a few at a time, as for a matrix that exceeds the slots
  Lookup,   // a few rows, which the host picks out: an embedding table
  Experts,  // the rows that a call routes to. An expert that is a module of its own is one row.
};

// In ascending order.
using Rows = std::vector<size_t>;

// The device memory in which streamed weights take turns.
struct SlotSizes {
  size_t dense_bytes = 0;
  size_t expert_bytes = 0;
  std::vector<size_t> cached_experts{};  // per cache
};

}  // namespace ferry::core
