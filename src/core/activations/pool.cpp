#include "core/activations/pool.h"

#include <algorithm>
#include <bit>

#include "core/memory/pinned_source.h"

namespace ferry::core {
namespace {

// Slabs are powers of two, because torch rounds pinned allocations up to those.
constexpr size_t kSmallestActivationSlab = size_t{2} << 20;
constexpr size_t kLargestActivationSlab = size_t{256} << 20;
constexpr size_t kMostIdleSteps = 32;

}  // namespace

std::vector<ActivationPool::Range> ActivationPool::take(size_t bytes) {
  while (free_bytes_ < bytes && can_pin_) can_pin_ = grow(bytes);
  if (free_bytes_ < bytes)
    return {{slabs_.insert(slabs_.end(), {allocate_host(bytes, /*aligned=*/true), false}), 0, bytes}};
  for (auto slab = slabs_.begin(); slab != slabs_.end(); ++slab) {
    for (const auto& [offset, length] : slab->free) {
      if (length >= bytes) return {cut(slab, offset, bytes)};
    }
  }
  std::vector<Range> ranges;
  for (auto slab = slabs_.begin(); bytes > 0; ++slab) {
    while (bytes > 0 && !slab->free.empty()) {
      const auto [offset, length] = *slab->free.begin();
      bytes -= ranges.emplace_back(cut(slab, offset, std::min(bytes, length))).bytes;
    }
  }
  return ranges;
}

// Takes `bytes` from the start of the free range at `offset`.
ActivationPool::Range ActivationPool::cut(std::list<Slab>::iterator slab, size_t offset, size_t bytes) {
  const size_t taken = align_up(bytes);
  const size_t rest = slab->free.extract(offset).mapped() - taken;
  if (rest > 0) slab->free.emplace(offset + taken, rest);
  free_bytes_ -= taken;
  return {slab, offset, bytes};
}

// Adds a slab for `bytes`, or for an eighth of the pool if that is more, since each pinning stalls the device.
bool ActivationPool::grow(size_t bytes) {
  const size_t wanted =
      std::clamp(std::bit_ceil(std::max(bytes, pinned_bytes_ / 8)), kSmallestActivationSlab, kLargestActivationSlab);
  for (size_t size = wanted; size >= kSmallestActivationSlab; size /= 2) {
    c10::Storage memory = try_pin(lane_, size, /*can_do_without=*/size < wanted);
    if (!memory) continue;
    slabs_.push_back({std::move(memory), true, {{0, size}}, step_});
    pinned_bytes_ += size;
    free_bytes_ += size;
    return true;
  }
  report_pinned_shortage();
  return false;
}

void ActivationPool::give_back(const std::vector<Range>& ranges) {
  for (const auto& [slab, offset, bytes] : ranges) {
    if (!slab->pinned) {
      slabs_.erase(slab);
      continue;
    }
    slab->last_step = step_;
    free_bytes_ += align_up(bytes);
    auto& free = slab->free;
    const auto join_next = [&free](auto range) {
      if (const auto next = free.extract(range->first + range->second)) range->second += next.mapped();
    };
    const auto range = free.emplace(offset, align_up(bytes)).first;
    join_next(range);
    if (range != free.begin()) join_next(std::prev(range));
  }
}

void ActivationPool::begin_step() {
  ++step_;
  can_pin_ = true;
  std::erase_if(slabs_, [this](const Slab& slab) {
    const size_t size = slab.memory.nbytes();
    if (step_ - slab.last_step <= kMostIdleSteps || slab.free.empty() || slab.free.begin()->second != size)
      return false;
    pinned_bytes_ -= size;
    free_bytes_ -= size;
    return true;
  });
}

}  // namespace ferry::core
