#pragma once

#include <c10/util/SmallVector.h>

#include <cstddef>
#include <span>

#include "sim/model/operation.h"

namespace ferry::sim {

using Bytes = std::span<const std::byte>;

inline bool overlap(Bytes a, Bytes b) { return a.data() < b.data() + b.size() && b.data() < a.data() + a.size(); }

// The exact bytes of a strided tensor. Two columns of one matrix do not overlap.
class Region {
 public:
  explicit Region(const Use& use);

  // From the first byte to the last. Empty for an empty tensor.
  Bytes extent() const { return extent_; }
  bool overlaps(const Region& other) const;
  // Conservative: for a strided region it is true only if `other` is identical.
  bool contains(const Region& other) const;

 private:
  struct Axis {
    size_t size;
    size_t stride;  // In bytes.
    bool operator==(const Axis&) const = default;
  };

  template <typename Test>
  bool any_run(Bytes within, const std::byte* origin, size_t axes, const Test& test) const;

  Bytes extent_;
  size_t run_ = 0;                  // Bytes in each contiguous piece.
  c10::SmallVector<Axis, 2> axes_;  // How the pieces repeat, by rising stride. Empty if dense.
};

}  // namespace ferry::sim
