#include "sim/checker/region.h"

#include <algorithm>

namespace ferry::sim {

Region::Region(const Use& use) {
  if (use.data == nullptr || std::find(use.sizes.begin(), use.sizes.end(), 0) != use.sizes.end()) return;
  run_ = c10::elementSize(use.dtype);
  c10::SmallVector<Axis, 6> axes;
  for (size_t i = 0; i < use.sizes.size(); ++i) {
    if (use.sizes[i] > 1 && use.strides[i] > 0)
      axes.push_back({static_cast<size_t>(use.sizes[i]), use.strides[i] * run_});
  }
  std::sort(axes.begin(), axes.end(), [](const Axis& a, const Axis& b) { return a.stride < b.stride; });
  size_t length = run_;
  for (const Axis& axis : axes) {
    length += (axis.size - 1) * axis.stride;
    if (axes_.empty() && axis.stride <= run_) {
      run_ = length;
    } else {
      axes_.push_back(axis);
    }
  }
  extent_ = {use.data, length};
}

// Whether `test` holds for a piece that overlaps `within`, among those that the first `axes` axes reach from `origin`.
template <typename Test>
bool Region::any_run(Bytes within, const std::byte* origin, size_t axes, const Test& test) const {
  if (axes == 0) return overlap({origin, run_}, within) && test(Bytes(origin, run_));
  size_t inner = run_;
  for (size_t i = 0; i + 1 < axes; ++i) inner += (axes_[i].size - 1) * axes_[i].stride;
  const auto [size, stride] = axes_[axes - 1];
  const size_t first = within.data() < origin + inner ? 0 : (within.data() - origin - inner) / stride + 1;
  for (size_t i = first; i < size && origin + i * stride < within.data() + within.size(); ++i) {
    if (any_run(within, origin + i * stride, axes - 1, test)) return true;
  }
  return false;
}

bool Region::overlaps(const Region& other) const {
  if (extent_.empty() || other.extent_.empty()) return false;
  return overlap(extent_, other.extent_) && any_run(other.extent_, extent_.data(), axes_.size(), [&](Bytes run) {
           return other.any_run(run, other.extent_.data(), other.axes_.size(), [](Bytes) { return true; });
         });
}

bool Region::contains(const Region& other) const {
  if (!axes_.empty()) return extent_.data() == other.extent_.data() && run_ == other.run_ && axes_ == other.axes_;
  return extent_.data() <= other.extent_.data() &&
         other.extent_.data() + other.extent_.size() <= extent_.data() + extent_.size();
}

}  // namespace ferry::sim
