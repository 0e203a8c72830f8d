#pragma once

#include <functional>
#include <span>
#include <vector>

#include "core/offload/arena.h"

namespace ferry::core {

inline constexpr size_t kLargestSlab = size_t{256} << 20U;

struct UnitSpec {
  std::vector<at::Tensor> weights;  // dense and not empty; only their shapes, strides and dtypes are used
  bool on_disk = false;
};

// Reads one weight of a unit that is on disk, as a CPU tensor of the right shape. Any thread may call it.
using WeightReader = std::function<at::Tensor(size_t unit, size_t weight)>;

// Holds streamed weights while they are off the device. They lie end to end in slabs, which are large blocks of pinned
// host memory, or they stay on disk behind a reader. A unit has the same layout here as in a slot.
// Calls of `send` and `read` may run concurrently. Any other call must run alone.
class WeightStore {
 public:
  struct Weight {
    at::Tensor like;  // has the weight's shape, strides and dtype
    size_t offset;    // in its unit
  };

  // Without a lane nothing is pinned. `slab_bytes` is a power of two.
  WeightStore(Lane* lane, std::span<const UnitSpec> units, WeightReader reader, size_t slab_bytes);

  size_t unit_count() const { return units_.size(); }
  size_t bytes_of(size_t unit) const { return units_.at(unit).bytes; }
  std::span<const Weight> weights_of(size_t unit) const { return units_.at(unit).weights; }
  // Whether `send` copies through staging, which takes host time and may wait.
  bool needs_staging() const { return has_disk_ || (lane_ != nullptr && !pinning_); }

  // Copies a CPU tensor in. Slabs are allocated as they are reached, so the caller can free its weights one by one.
  // No copy from the store may be in flight.
  void write(size_t unit, size_t weight, const at::Tensor& values);
  // A CPU tensor with the weight's layout. It aliases the store if the weight lies within one slab.
  at::Tensor read(size_t unit, size_t weight) const;
  // Frees the slabs that hold only units before `unit`.
  void discard_before(size_t unit);

  // Queues the copies of a unit on the weight stream. The caller has made that stream current.
  void send(size_t unit, const Place& to) const;

 private:
  struct Unit {
    std::vector<Weight> weights;
    size_t bytes = 0;
    size_t start = 0;  // in the slabs laid end to end
    bool on_disk = false;
  };
  struct Slab {
    Arena memory;
    bool pinned;
  };

  void add_slab();
  void stop_pinning();
  void release_pinned_cache() const;
  // Calls `visit(slab, offset in the slab, bytes before this piece, bytes)` for each slab that the range touches.
  template <class Visit>
  void for_each_piece(size_t start, size_t bytes, Visit visit) const;

  Lane* const lane_;
  const WeightReader reader_;
  const size_t slab_bytes_;
  std::vector<Unit> units_;
  std::vector<Slab> slabs_;
  size_t host_bytes_ = 0;
  bool has_disk_ = false;
  bool pinning_;
};

}  // namespace ferry::core
