#include "sim/model/copy_queue.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "sim/model/operation.h"

namespace ferry::sim {
namespace {

// A program that never waits must not pile up copies without end.
constexpr size_t kMostCopies = 2048;
constexpr size_t kMostStagedBytes = size_t{256} << 20U;

bool is_pinned(const std::shared_ptr<MemoryBlock>& block) { return block && block->pinned(); }

}  // namespace

void Copy::stage() {
  staged = std::make_unique_for_overwrite<std::byte[]>(size);
  std::memcpy(staged.get(), from, size);
  from = staged.get();
  from_block.reset();
}

void CopyQueue::push(Copy copy) {
  if (copy.staged) staged_bytes_ += copy.size;
  queued_.push_back(std::move(copy));
  while (queued_.size() > kMostCopies || staged_bytes_ > kMostStagedBytes) run_one(queued_.begin());
}

void CopyQueue::run(const VectorClock& clock) {
  for (auto next = queued_.begin(); next != queued_.end();) {
    const auto copy = next++;
    if (clock.covers(copy->point)) run_one(copy);
  }
}

void CopyQueue::run_one(Copies::iterator copy) {
  if (copy->staged) staged_bytes_ -= copy->size;
  if (is_pinned(copy->from_block)) land(copy->from, copy->size);
  if (is_pinned(copy->to_block)) {
    land(copy->to, copy->size);
    if (!known_.covers(copy->point)) {
      copy->stage();
      landing_.splice(landing_.end(), queued_, copy);
      if (landing_.size() > kMostCopies) land(landing_.front().to, landing_.front().size);
      return;
    }
  }
  move_bytes(*copy);
  queued_.erase(copy);
}

void CopyQueue::land_known() {
  landing_.remove_if([&](const Copy& copy) {
    const bool due = known_.covers(copy.point);
    if (due) move_bytes(copy);
    return due;
  });
}

void CopyQueue::land(const std::byte* data, size_t size) {
  landing_.remove_if([&](const Copy& copy) {
    const bool due = copy.to < data + size && data < copy.to + copy.size;
    if (due) move_bytes(copy);
    return due;
  });
}

bool CopyQueue::uses(const std::byte* data, size_t size) const {
  return std::ranges::any_of(queued_, [&](const Copy& copy) {
    const auto overlaps = [&](const std::byte* start) { return start < data + size && data < start + copy.size; };
    return overlaps(copy.from) || overlaps(copy.to);
  });
}

void CopyQueue::move_bytes(const Copy& copy) {
  const bool writes = is_pinned(copy.to_block);
  const auto& host = writes ? copy.to_block : copy.from_block;
  const std::span<const std::byte> range(writes ? copy.to : copy.from, copy.size);
  const bool watched = observer_ != nullptr && is_pinned(host);
  if (watched) observer_->expose(*host, range, writes);
  std::memcpy(copy.to, copy.from, copy.size);
  if (watched) observer_->conceal(*host, range);
}

}  // namespace ferry::sim
