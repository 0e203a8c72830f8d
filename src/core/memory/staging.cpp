#include "core/memory/staging.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/util/SmallVector.h>
#include <ferry/stats.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <condition_variable>

#include "core/runtime/counters.h"

namespace ferry::core {
namespace {

constexpr size_t kLargestBlock = size_t{8} << 20;  // so that the latency of a copy is a small part of it
constexpr int64_t kSmallestLimit = 32 << 10;
constexpr size_t kFewestBlocks = 4;                 // in each direction
constexpr size_t kRewindBytes = size_t{256} << 10;  // small leases start over this often, to stay in the CPU's cache

std::atomic<size_t> staging_limit{size_t{128} << 20};

size_t block_bytes_under(size_t limit) { return std::min(kLargestBlock, std::bit_floor(limit / 2 / kFewestBlocks)); }

bool is_behind_compute(const Lane& lane, c10::Stream stream) {
  return stream != lane.upload_stream && stream != lane.download_stream;
}

}  // namespace

// Leases take consecutive ranges of a block while they stay on one stream, so that one event covers them all.
struct StagingBlock {
  StagingBlock(Lane& first_user, size_t bytes) : size(bytes), lane(&first_user), stream(first_user.upload_stream) {
    const LaneGuard guard(*lane);
    memory = c10::Storage(c10::Storage::use_byte_size_t(), bytes,
                          at::getHostAllocator(lane->device.type())->allocate(bytes));
    count_staging(static_cast<int64_t>(size));
  }
  StagingBlock(const StagingBlock&) = delete;
  StagingBlock& operator=(const StagingBlock&) = delete;
  // Torch's pinned allocator knows of the copies in flight, and keeps the memory until they end.
  ~StagingBlock() {
    const LaneGuard guard(*lane);
    memory = {};
    count_staging(-static_cast<int64_t>(size));
  }

  bool behind_compute() const { return used > 0 && is_behind_compute(*lane, stream); }

  c10::Storage memory;
  size_t size;
  size_t used = 0;  // nothing is in flight at 0
  Lane* lane;
  c10::Stream stream;
  Event last_copy;
};

class StagingPool {
 public:
  using Block = std::unique_ptr<StagingBlock>;

  explicit StagingPool(Direction direction) : direction_(direction) {}

  static StagingPool& of(Direction direction) {
    static auto* const up = new StagingPool(Direction::Up);
    static auto* const down = new StagingPool(Direction::Down);
    return direction == Direction::Up ? *up : *down;
  }

  std::optional<Lease> take(Lane& lane, c10::Stream stream, size_t bytes, bool may_wait) {
    Block block = find_block(lane, stream, bytes, may_wait);
    if (!block) return std::nullopt;
    block->lane = &lane;
    block->stream = stream;
    return Lease(*this, std::move(block), bytes);
  }

  void give_back(Block block) {
    const std::scoped_lock lock(mutex_);
    --leased_;
    if (block->size == staging_block_bytes() && idle_.size() + leased_ < capacity()) idle_.push_back(std::move(block));
    returned_.notify_all();
  }

  // Drops the blocks that are not leased. The others go when they come back, if they no longer fit the limit.
  void clear() {
    std::unique_lock lock(mutex_);
    const std::vector<Block> dropped = std::exchange(idle_, {});
    returned_.notify_all();
    lock.unlock();
    if (dropped.empty()) return;
    const LaneGuard guard(*dropped.front()->lane);
    for (const Block& block : dropped) block->memory = {};
    at::getHostAllocator(dropped.front()->lane->device.type())->empty_cache();
  }

 private:
  using Position = std::vector<Block>::iterator;

  static size_t capacity() {
    const size_t limit = staging_limit;
    return limit / 2 / block_bytes_under(limit);
  }

  Block find_block(Lane& lane, c10::Stream stream, size_t bytes, bool may_wait) {
    const bool rationed = direction_ == Direction::Up && is_behind_compute(lane, stream);
    std::exception_ptr pinning_failure;
    std::unique_lock lock(mutex_);
    while (true) {
      if (const auto open = find_open(stream, bytes); open != idle_.end()) return lend(open);
      // Note [Staging behind compute]: past the ration, a block can only take the place of another such block.
      const bool past_ration = rationed && count_behind_compute() >= capacity() / kFewestBlocks;
      if (const auto complete = find_complete(lane, bytes, past_ration); complete != idle_.end()) return lend(complete);

      const bool outgrown = bytes > staging_block_bytes();  // the limit shrank after the caller had made its plan
      if (!pinning_failure && (outgrown || (!past_ration && idle_.size() + leased_ < capacity()))) {
        if (Block block = pin(lock, lane, bytes, pinning_failure)) return block;
        continue;
      }
      if (!may_wait) return nullptr;
      if (const auto oldest = find_oldest(lane, bytes, past_ration); oldest != idle_.end()) {
        return wait_for(lock, lend(oldest));
      }
      if (leased_ > 0) {
        returned_.wait(lock);
      } else if (pinning_failure) {
        std::rethrow_exception(pinning_failure);
      } else {
        idle_.erase(idle_.begin());  // pinned for another back end
      }
    }
  }

  static bool suits(const StagingBlock& block, const Lane& lane, size_t bytes) {
    return bytes <= block.size && block.lane->device.type() == lane.device.type();
  }

  size_t count_behind_compute() const {
    return std::ranges::count_if(idle_, [](const Block& block) { return block->behind_compute(); });
  }

  Position find_open(c10::Stream stream, size_t bytes) {
    const auto open = std::ranges::find_if(
        idle_, [&](const Block& block) { return block->stream == stream && block->used + bytes <= block->size; });
    if (open == idle_.end()) return open;
    StagingBlock& block = **open;
    if (block.used == 0) return idle_.end();  // an empty block is subject to the ration
    const bool due = block.used / kRewindBytes != (block.used + bytes) / kRewindBytes;
    if (due && block.last_copy.query()) block.used = 0;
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
        if (block.last_copy.query()) {
          block.used = 0;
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
    const auto usable = [&](const Block& block) { return suits(*block, lane, bytes); };
    const auto preferred = std::ranges::find_if(
        idle_, [&](const Block& block) { return usable(block) && block->behind_compute() == behind_compute; });
    return preferred != idle_.end() || leased_ > 0 ? preferred : std::ranges::find_if(idle_, usable);
  }

  Block lend(Position position) {
    Block block = std::move(*position);
    idle_.erase(position);
    ++leased_;
    return block;
  }

  Block pin(std::unique_lock<std::mutex>& lock, Lane& lane, size_t bytes, std::exception_ptr& failure) {
    ++leased_;
    lock.unlock();
    try {
      return std::make_unique<StagingBlock>(lane, std::max(staging_block_bytes(), std::bit_ceil(bytes)));
    } catch (const std::exception&) {
      failure = std::current_exception();  // the blocks that exist may still do
    }
    lock.lock();
    --leased_;
    returned_.notify_all();
    return nullptr;
  }

  Block wait_for(std::unique_lock<std::mutex>& lock, Block block) {
    lock.unlock();
    try {
      block->last_copy.synchronize();
    } catch (...) {
      give_back(std::move(block));
      throw;
    }
    block->used = 0;
    return block;
  }

  const Direction direction_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<Block> idle_;  // not leased, oldest first; their copies may be in flight
  size_t leased_ = 0;
};

size_t staging_block_bytes() { return block_bytes_under(staging_limit.load(std::memory_order_relaxed)); }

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

void Lease::send(const Place& to, size_t bytes) {
  queue_copy(to, place(), bytes);
  block_->last_copy.record(*block_->lane, block_->stream);
}

void Lease::receive(const Place& from, size_t bytes, size_t offset) {
  queue_copy(place() + offset, from, bytes);
  block_->last_copy.record(*block_->lane, block_->stream);
}

void Lease::wait() const { block_->last_copy.synchronize(); }

void Lease::mark_complete() { block_->used = 0; }

}  // namespace ferry::core

void ferry::set_staging_limit(int64_t bytes) {
  using core::StagingPool;
  TORCH_CHECK_VALUE(bytes >= core::kSmallestLimit, "The staging limit must be at least ", core::kSmallestLimit,
                    " bytes, but is ", bytes, ".");
  core::Lane::require_unforked();
  if (core::staging_limit.exchange(bytes) == static_cast<size_t>(bytes)) return;
  StagingPool::of(core::Direction::Up).clear();
  StagingPool::of(core::Direction::Down).clear();
}
