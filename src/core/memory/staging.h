// The pinned memory that copies pass through: equal blocks, reused, in one bounded pool for each direction.
//
// Note [Staging behind compute]
// A small upload goes on the caller's own stream, so its block stays in flight until the compute before it has run.
// If that happened to every block, the next upload would have to wait for compute. So at most a quarter of the upload
// blocks, the ration, may be behind compute, and an upload on the side stream waits only for the others.
//
// Note [Short of pinned memory]
// A pool that cannot pin a block makes do with those that it has. If it has none, it frees torch's idle pinned memory.
// If that fails too, both pools drop their idle blocks and halve the size of new ones, again and again. In the end the
// blocks are ordinary memory, from which the driver copies as it does for `Tensor.to`. After a minute they try again.
#pragma once

#include <optional>

#include "core/memory/host_copy.h"
#include "core/memory/tensors.h"

namespace ferry::core {

inline constexpr size_t kDefaultStagingLimit = size_t{128} << 20;

enum class Direction { Up, Down };

struct StagingBlock;
class StagingPool;

// The most that one lease should ask for.
size_t staging_block_bytes();

size_t staging_bytes_per_direction();

// Exclusive use of a range of pinned memory, for copies on one stream, which must be current when they are queued.
// The range is not handed out again before those copies are complete, however early the lease ends.
class Lease {
 public:
  // Waits for earlier copies if the pool is used up. The caller holds no other lease, or two callers could deadlock.
  static Lease take(Direction direction, Lane& lane, c10::Stream stream, size_t bytes);
  // Never waits.
  static std::optional<Lease> try_take(Direction direction, Lane& lane, c10::Stream stream, size_t bytes);

  Lease(Lease&& other) noexcept;
  Lease& operator=(Lease&&) = delete;
  ~Lease();

  std::byte* data() const;
  // Cached while staging goes round in a single block. Once the link lags behind, it passes through many cold ones.
  Warmth warmth() const;
  // With `share_event`, a copy on a default stream gets no event of its own, which saves a driver call. A later one
  // will cover it.
  void send(const Place& to, size_t bytes, bool share_event = false);
  void receive(const Place& from, size_t bytes, size_t offset = 0);
  // The host waits for the copies of this lease, and so for all earlier ones on its stream.
  void wait() const;
  // Tells the pool that the caller has seen the copies complete.
  void mark_complete();

 private:
  friend class StagingPool;
  Lease(StagingPool& pool, std::unique_ptr<StagingBlock> block, size_t bytes);
  Place place() const;

  StagingPool* pool_;
  std::unique_ptr<StagingBlock> block_;
  size_t offset_;
};

}  // namespace ferry::core
