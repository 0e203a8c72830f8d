#include "core/memory/staging.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>
#include <ferry/stats.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <condition_variable>

#include "core/memory/host_cache.h"
#include "core/memory/pinned_source.h"
#include "core/runtime/counters.h"
#include "core/runtime/language.h"

namespace ferry::core {
namespace {

constexpr size_t kLargestBlock = size_t{8} << 20;  // so that the latency of a copy is a small part of it
constexpr int64_t kSmallestLimit = 32 << 10;
constexpr size_t kFewestBlocks = 4;                 // in each direction
constexpr size_t kRewindBytes = size_t{256} << 10;  // small leases start over this often, to stay in the CPU's cache

constexpr size_t kMostCopiesPerEvent = 16;
constexpr unsigned kMostHalvings = 5;
constexpr std::chrono::minutes kLongestShortage{1};

std::atomic<size_t> staging_limit{kDefaultStagingLimit};

// Note [Short of pinned memory]: how often the block size has been halved. Past kMostHalvings, blocks are not pinned.
std::atomic<unsigned> shortage{0};
std::atomic<Clock::time_point> shortage_ends;

bool blocks_are_pinned() { return shortage <= kMostHalvings; }

size_t block_bytes_under(size_t limit) { return std::min(kLargestBlock, std::bit_floor(limit / 2 / kFewestBlocks)); }

bool is_behind_compute(const Lane& lane, c10::Stream stream) {
  return stream != lane.upload_stream && stream != lane.download_stream;
}

}  // namespace

// Leases take consecutive ranges of a block while they stay on one stream, so that one event covers them all.
struct StagingBlock {
  StagingBlock(Lane& first_user, c10::Storage storage, bool pinned)
      : memory(std::move(storage)),
        size(memory.nbytes()),
        pinned(pinned),
        lane(&first_user),
        stream(first_user.upload_stream) {
    if (pinned) count_staging(static_cast<int64_t>(size));
  }
  StagingBlock(const StagingBlock&) = delete;
  StagingBlock& operator=(const StagingBlock&) = delete;
  // Torch's pinned allocator knows of the copies in flight, and keeps the memory until they end.
  ~StagingBlock() {
    const LaneGuard guard(*lane);
    memory = {};
    if (pinned) count_staging(-static_cast<int64_t>(size));
  }

  bool behind_compute() const { return used > 0 && is_behind_compute(*lane, stream); }

  void record() {
    last_copy.record(*lane, stream);
    unrecorded_copies = 0;
  }

  // The event that follows every copy so far.
  const Event& after_copies() {
    if (unrecorded_copies > 0) record();
    return last_copy;
  }

  void rewind() {
    used = 0;
    next_rewind = kRewindBytes;
  }

  c10::Storage memory;
  size_t size;
  bool pinned;
  size_t used = 0;                    // nothing is in flight at 0
  size_t next_rewind = kRewindBytes;  // from this much use on, it is worth asking whether the copies have ended
  Lane* lane;
  c10::Stream stream;
  Event last_copy;
  size_t unrecorded_copies = 0;       // after `last_copy`
  Warmth warmth = Warmth::Cold;       // as of the last rewind
  bool counts_toward_ration = false;  // while it is leased
};

class StagingPool {
 public:
  using OwnedBlock = std::unique_ptr<StagingBlock>;

  explicit StagingPool(Direction direction) : direction_(direction) {}

  static StagingPool& of(Direction direction) {
    static auto* const up = new StagingPool(Direction::Up);
    static auto* const down = new StagingPool(Direction::Down);
    return direction == Direction::Up ? *up : *down;
  }

  std::optional<Lease> take(Lane& lane, c10::Stream stream, size_t bytes, bool may_wait) {
    OwnedBlock block = find_block(lane, stream, bytes, may_wait);
    if (!block) return std::nullopt;
    block->lane = &lane;
    block->stream = stream;
    return Lease(*this, std::move(block), bytes);
  }

  void give_back(OwnedBlock block) {
    if (shortage > 0 && Clock::now() > shortage_ends.load() && shortage.exchange(0) > 0) clear_both();
    const std::scoped_lock lock(mutex_);
    end_lease(block->counts_toward_ration);
    const bool is_current = block->size == staging_block_bytes() && block->pinned == blocks_are_pinned();
    if (is_current && idle_.size() + leased_ < capacity()) idle_.push_back(std::move(block));
  }

  static void clear_both() {
    of(Direction::Up).clear();
    of(Direction::Down).clear();
  }

  // Drops the blocks that are not leased. The others go when they come back, if they no longer fit the limit.
  void clear() {
    std::unique_lock lock(mutex_);
    const std::vector<OwnedBlock> dropped = std::exchange(idle_, {});
    returned_.notify_all();
    lock.unlock();
    if (dropped.empty()) return;
    const LaneGuard guard(*dropped.front()->lane);
    for (const OwnedBlock& block : dropped) block->memory = {};
    release_idle_pinned_memory(*dropped.front()->lane);
  }

 private:
  using Position = std::vector<OwnedBlock>::iterator;

  static size_t capacity() {
    const size_t limit = staging_limit;
    return limit / 2 / block_bytes_under(limit);
  }

  OwnedBlock find_block(Lane& lane, c10::Stream stream, size_t bytes, bool may_wait) {
    const bool rationed = direction_ == Direction::Up && is_behind_compute(lane, stream);
    bool can_grow = true;
    std::unique_lock lock(mutex_);
    while (true) {
      if (const auto open = find_open(stream, bytes); open != idle_.end()) return lease(open, rationed);
      // Note [Staging behind compute]: past the ration, a block can only take the place of another such block.
      const bool past_ration = rationed && count_behind_compute() >= capacity() / kFewestBlocks;
      if (const auto complete = find_complete(lane, bytes, past_ration); complete != idle_.end())
        return lease(complete, rationed);

      const bool outgrown = bytes > staging_block_bytes();  // blocks shrank after the caller had made its plan
      if (can_grow && (outgrown || (!past_ration && idle_.size() + leased_ < capacity()))) {
        const bool has_others = (leased_ > 0 && !outgrown) || std::ranges::any_of(idle_, [&](const OwnedBlock& block) {
                                  return suits(*block, lane, bytes);
                                });
        if (OwnedBlock block = grow(lock, lane, bytes, rationed, /*insist=*/may_wait && !has_others)) return block;
        can_grow = false;
        continue;
      }
      if (!may_wait) return nullptr;
      if (const auto oldest = find_oldest(lane, bytes, past_ration); oldest != idle_.end()) {
        return wait_for(lock, lease(oldest, rationed));
      }
      if (leased_ > 0) {
        returned_.wait(lock);
      } else if (!idle_.empty()) {
        idle_.erase(idle_.begin());  // too small, or pinned for another back end
      }
      can_grow = true;
    }
  }

  static bool suits(const StagingBlock& block, const Lane& lane, size_t bytes) {
    return bytes <= block.size && block.lane->device.type() == lane.device.type();
  }

  size_t count_behind_compute() const {
    return rationed_leases_ +
           std::ranges::count_if(idle_, [](const OwnedBlock& block) { return block->behind_compute(); });
  }

  Position find_open(c10::Stream stream, size_t bytes) {
    const auto open = std::ranges::find_if(
        idle_, [&](const OwnedBlock& block) { return block->stream == stream && block->used + bytes <= block->size; });
    if (open == idle_.end()) return open;
    StagingBlock& block = **open;
    if (block.used == 0) return idle_.end();  // an empty block is subject to the ration
    if (block.used + bytes >= block.next_rewind && block.unrecorded_copies == 0) {
      block.next_rewind = block.used + bytes + kRewindBytes;
      if (block.last_copy.query()) block.rewind();
    }
    return open;
  }

  // The newest one, which is the likeliest to be in the CPU's cache still.
  Position find_complete(const Lane& lane, size_t bytes, bool only_behind_compute) {
    c10::SmallVector<c10::Stream, 4> running;  // blocks lie in the order of their copies, so later ones need no poll
    auto newest = idle_.end();
    for (auto position = idle_.begin(); position != idle_.end(); ++position) {
      StagingBlock& block = **position;
      if (!suits(block, lane, bytes) || (only_behind_compute && !block.behind_compute())) continue;
      if (block.used > 0 && std::ranges::find(running, block.stream) == running.end()) {
        if (block.after_copies().query()) {
          block.rewind();
        } else {
          running.push_back(block.stream);
        }
      }
      if (block.used == 0) newest = position;
    }
    return newest;
  }

  // Prefers the kind of block that is asked for, and takes the other kind only if no lease can still come back.
  Position find_oldest(const Lane& lane, size_t bytes, bool behind_compute) {
    const auto usable = [&](const OwnedBlock& block) { return suits(*block, lane, bytes); };
    const auto preferred = std::ranges::find_if(
        idle_, [&](const OwnedBlock& block) { return usable(block) && block->behind_compute() == behind_compute; });
    return preferred != idle_.end() || leased_ > 0 ? preferred : std::ranges::find_if(idle_, usable);
  }

  OwnedBlock lease(Position position, bool rationed) {
    OwnedBlock block = std::move(*position);
    if (block->used == 0) block->warmth = position + 1 == idle_.end() ? Warmth::Cached : Warmth::Cold;
    idle_.erase(position);
    begin_lease(rationed);
    block->counts_toward_ration = rationed;
    return block;
  }

  void begin_lease(bool rationed) {
    ++leased_;
    rationed_leases_ += rationed ? 1 : 0;
  }

  void end_lease(bool rationed) {
    --leased_;
    rationed_leases_ -= rationed ? 1 : 0;
    returned_.notify_all();
  }

  // A new block, which counts as leased. Null, with `lock` held again, if none could be pinned and `insist` is false.
  OwnedBlock grow(std::unique_lock<std::mutex>& lock, Lane& lane, size_t bytes, bool rationed, bool insist) {
    begin_lease(rationed);
    lock.unlock();
    auto undo = c10::make_scope_exit([&] {
      lock.lock();
      end_lease(rationed);
    });
    OwnedBlock block = insist ? new_block(lane, bytes) : try_new_block(lane, bytes, /*can_do_without=*/true);
    if (!block) return nullptr;
    undo.release();
    block->counts_toward_ration = rationed;
    return block;
  }

  static OwnedBlock unpinned_block(Lane& lane, size_t bytes) {
    return std::make_unique<StagingBlock>(lane, allocate_host(bytes, /*aligned=*/true), /*pinned=*/false);
  }

  static OwnedBlock try_new_block(Lane& lane, size_t bytes, bool can_do_without) {
    const size_t size = std::max(staging_block_bytes(), std::bit_ceil(bytes));
    if (!blocks_are_pinned()) return unpinned_block(lane, size);
    c10::Storage memory = try_pin(lane, size, can_do_without);
    return memory ? std::make_unique<StagingBlock>(lane, std::move(memory), /*pinned=*/true) : nullptr;
  }

  // Note [Short of pinned memory]
  static OwnedBlock new_block(Lane& lane, size_t bytes) {
    OwnedBlock block = try_new_block(lane, bytes, /*can_do_without=*/false);
    if (!block && shortage == 0) report_pinned_shortage();
    while (!block && bytes <= staging_block_bytes()) {
      shortage_ends = Clock::now() + kLongestShortage;
      ++shortage;
      clear_both();
      block = try_new_block(lane, bytes, /*can_do_without=*/true);
    }
    return block ? std::move(block) : unpinned_block(lane, std::bit_ceil(bytes));
  }

  OwnedBlock wait_for(std::unique_lock<std::mutex>& lock, OwnedBlock block) {
    lock.unlock();
    try {
      block->after_copies().synchronize();
    } catch (...) {
      give_back(std::move(block));
      throw;
    }
    block->rewind();
    block->warmth = Warmth::Cold;
    return block;
  }

  const Direction direction_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<OwnedBlock> idle_;  // not leased, oldest first; their copies may be in flight
  size_t leased_ = 0;
  size_t rationed_leases_ = 0;  // those of `leased_` that will be behind compute
};

size_t staging_block_bytes() {
  const size_t bytes = block_bytes_under(staging_limit.load(std::memory_order_relaxed));
  const unsigned halvings = shortage.load(std::memory_order_relaxed);
  return halvings > kMostHalvings ? bytes : std::max(bytes >> halvings, block_bytes_under(kSmallestLimit));
}

size_t staging_bytes_per_direction() { return staging_limit.load(std::memory_order_relaxed) / 2; }

Lease::Lease(StagingPool& pool, std::unique_ptr<StagingBlock> block, size_t bytes)
    : pool_(&pool), block_(std::move(block)), offset_(block_->used) {
  block_->used += align_up(bytes);
}

Lease::Lease(Lease&& other) noexcept = default;

Lease::~Lease() {
  if (block_) pool_->give_back(std::move(block_));
}

Lease Lease::take(Direction direction, Lane& lane, c10::Stream stream, size_t bytes) {
  return *StagingPool::of(direction).take(lane, stream, bytes, /*may_wait=*/true);
}

std::optional<Lease> Lease::try_take(Direction direction, Lane& lane, c10::Stream stream, size_t bytes) {
  return StagingPool::of(direction).take(lane, stream, bytes, /*may_wait=*/false);
}

Place Lease::place() const { return {block_->memory, kHostKeys, offset_}; }

std::byte* Lease::data() const { return static_cast<std::byte*>(block_->memory.mutable_data()) + offset_; }

Warmth Lease::warmth() const { return block_->warmth; }

void Lease::send(const Place& to, size_t bytes, bool share_event) {
  ++block_->unrecorded_copies;
  queue_copy(to, place(), bytes);
  // Only a default stream may be recorded on later: any other could be destroyed, or be capturing a graph, by then.
  if (!share_event || block_->stream.id() != 0 || block_->unrecorded_copies >= kMostCopiesPerEvent) block_->record();
}

void Lease::receive(const Place& from, size_t bytes, size_t offset) {
  queue_copy(place() + offset, from, bytes);
  block_->record();
}

void Lease::wait() const { block_->last_copy.synchronize(); }

void Lease::mark_complete() { block_->rewind(); }

}  // namespace ferry::core

void ferry::set_staging_limit(int64_t bytes) {
  using core::StagingPool;
  TORCH_CHECK_VALUE(bytes >= core::kSmallestLimit, "The staging limit must be at least ", core::kSmallestLimit,
                    " bytes, but is ", bytes, ".");
  core::Lane::require_unforked();
  const bool was_short = core::shortage.exchange(0) > 0;
  if (core::staging_limit.exchange(bytes) == static_cast<size_t>(bytes) && !was_short) return;
  core::set_host_cache_limit(bytes);
  StagingPool::clear_both();
}
