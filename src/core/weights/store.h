#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/weights/access.h"
#include "core/weights/arena.h"
#include "core/weights/checkpoint_file.h"

namespace ferry::core {

inline constexpr size_t kLargestSlab = size_t{256} << 20U;

// The dtypes that a weight passes through, in order, between the store and its user.
using Casts = std::vector<at::ScalarType>;
at::Tensor apply_casts(at::Tensor values, const Casts& casts);

struct WeightSpec {
  std::string name;
  at::Tensor like;                  // dense and not empty; only its shape, strides, dtype and version counter are used
  std::vector<FileRange> ranges{};  // its elements in order, if it is on disk and needs no conversion but a cast
  at::ScalarType dtype_in_file = at::ScalarType::Undefined;  // of `ranges`
};

struct UnitSpec {
  std::vector<WeightSpec> weights;
  bool on_disk = false;
  Access access = Access::Whole;
  size_t rows = 1;   // of each weight, and each lies in one piece
  size_t cache = 0;  // if it holds experts
};

// Consecutive bytes of one weight, and where they go.
struct WeightPart {
  size_t weight;
  size_t from;
  size_t bytes;
  size_t to;
};

// Weights are numbered from 0, unit by unit.
struct StoreSpec {
  std::vector<UnitSpec> units;
  std::function<at::Tensor(size_t weight)> read;  // gives a weight on disk as a new CPU tensor; any thread may call it
  size_t spare_host_bytes = 0;                    // for weights on disk that are changed; the rest go to a scratch file
  size_t slab_bytes = kLargestSlab;               // a power of two
};

// Holds streamed weights while they are off the device. They lie end to end in slabs, which are large blocks of pinned
// host memory, or they stay on disk. A weight that has no room in the slabs, or outgrows it, gets memory of its own.
// `send` may run on another thread. Meanwhile `write`, `share`, `unshare`, `fold` and `discard_before` must not be
// called.
class WeightStore {
 public:
  enum class KeptIn : uint8_t { Pinned, Pageable, Disk };

  using WeakStorage = std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>>;

  struct Weight : WeightSpec {
    size_t index = 0;
    size_t unit = 0;
    size_t offset = 0;  // in a slot of its unit
    size_t start = 0;   // in the slabs laid end to end
    size_t room = 0;    // the bytes that it may take there; none if its unit is on disk
    Arena own{};        // if set, the values are here
    Casts casts{};
    WeakStorage shared{};          // what `share` gave out
    WeakStorage holder_of_room{};  // what `share` gave out earlier, and still has the old values in the slabs
    bool is_in_scratch = false;    // so `ranges` has its changed bytes, in the order of `like`
    uint64_t writes = 0;
    uint64_t cast_count = 0;

    // It moves whenever the values may have changed.
    uint64_t revision() const { return writes + like._version(); }
    bool fits_room(at::ScalarType type) const { return like.numel() * c10::elementSize(type) <= room; }
    at::ScalarType dtype() const { return casts.empty() ? like.scalar_type() : casts.back(); }
    bool is_on_disk() const { return room == 0 && !own; }
  };

  // Without a lane nothing is pinned.
  WeightStore(Lane* lane, StoreSpec spec);

  struct Unit {
    size_t first;  // of its weights
    size_t count;
    Access access;
    size_t rows;
    size_t cache;
    size_t bytes = 0;
  };

  size_t unit_count() const { return units_.size(); }
  const Unit& unit(size_t index) const { return units_.at(index); }
  size_t weight_count() const { return weights_.size(); }
  size_t bytes_of(size_t unit) const { return units_.at(unit).bytes; }
  // What so many rows of each of its weights take in a slot.
  size_t bytes_of(size_t unit, size_t rows) const;
  size_t row_bytes(const Weight& weight) const { return weight.like.nbytes() / units_[weight.unit].rows; }
  std::span<const Weight> weights_of(size_t unit) const;
  // The same, even after `discard_before`.
  std::span<const Weight> all_weights_of(size_t unit) const;
  const Weight& weight(size_t index) const;
  KeptIn kept_in(size_t index) const;
  // Whether `send` usually copies through staging, which takes host time and may wait.
  bool needs_staging() const { return has_disk_ || (lane_ != nullptr && !pinning_); }

  // A CPU tensor with the weight's layout, before its casts. It may alias the store.
  at::Tensor read(size_t index) const;
  // A new CPU tensor with these rows of the weight, before its casts.
  at::Tensor read_rows(size_t index, const Rows& rows) const;
  // A tensor on meta with the layout of so many rows of the weight.
  at::Tensor like_rows(size_t index, size_t rows) const;
  // Copies a CPU tensor in, and makes `dtype` the weight's. Slabs are allocated as they are reached, so the caller can
  // free its weights one by one.
  void write(size_t index, const at::Tensor& values, at::ScalarType dtype);
  void count_write(size_t index) { ++weights_.at(index).writes; }
  void count_cast(size_t index) { ++weights_.at(index).cast_count; }
  // Reads a weight's files straight into its place in the slabs. They must have it in its dtype.
  void load(size_t index);
  // Changes the dtype that users see, and leaves the stored bytes as they are. The weight is not shared.
  void cast(size_t index, at::ScalarType dtype);

  // The memory of a weight that is not on disk, with its casts done. While that lives, further calls give the same.
  c10::Storage share(size_t index);
  // Leaves the memory from `share` to its holder, if there is one, and moves the weight. NumPy may know the address.
  void unshare(size_t index);
  bool is_shared(size_t unit) const;
  // Moves weights back into the slabs, if only sharing had taken them out.
  void fold(size_t unit);

  // Frees the memory of the units before `unit`. Their weights can no longer be used.
  void discard_before(size_t unit);

  // Queues the copies of a unit on the weight stream, which is current. With `through_staging`, the store may be
  // changed on return. It stops early once `cancelled` is set.
  void send(size_t unit, const Place& to, bool through_staging, const std::atomic<bool>& cancelled) const;
  // The same for some parts of weights, which come weight by weight. It writes nothing between them.
  void send_parts(std::span<const WeightPart> parts, const Place& to, bool through_staging,
                  const std::atomic<bool>& cancelled, size_t largest_gap = 0) const;

 private:
  struct Slab {
    Arena memory;
    bool pinned;
  };

  void lay_out(Unit& unit);
  void write_to_scratch(Weight& target, const at::Tensor& values);
  void add_slab();
  void stop_pinning();
  void wait_for_users_copies(const Slab& slab) const;
  at::Tensor read_elements(const Weight& weight, std::span<const WeightPart> parts) const;
  void send_from_slabs(size_t start, size_t bytes, const Place& to, bool through_staging) const;
  void send_bytes(const Place& from, size_t bytes, const Place& to, bool direct) const;
  // Calls `visit(slab, offset in the slab, bytes before this piece, bytes)` for each slab that the range touches.
  template <class Visit>
  void for_each_piece(size_t start, size_t bytes, Visit visit) const;

  Lane* const lane_;
  const std::function<at::Tensor(size_t)> read_from_disk_;
  const size_t slab_bytes_;
  size_t spare_host_bytes_;
  std::shared_ptr<CheckpointFile> scratch_;
  size_t scratch_bytes_ = 0;
  std::vector<Weight> weights_;
  std::vector<Unit> units_;
  std::vector<Slab> slabs_;
  size_t host_bytes_ = 0;
  size_t discarded_units_ = 0;
  bool has_shared_ = false;
  bool has_disk_ = false;
  bool pinning_;
};

}  // namespace ferry::core
