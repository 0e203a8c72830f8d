#include "core/handoff/segment_cache.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <thread>

#include "core/handoff/fork_watch.h"
#include "core/handoff/owning_storage.h"
#include "core/runtime/worker.h"

namespace ferry::core {
namespace {

constexpr std::chrono::milliseconds kSweepInterval{200};

}  // namespace

// The cache's mutex guards the members that change.
struct CachedSegment {
  CachedSegment(const Descriptor& file, size_t capacity) : mapping(file, capacity), capacity(capacity) {}

  void return_to_worker_if_unused() const {
    if (!being_read && lent.empty()) mapping.change_state(SegmentState::Received, SegmentState::Free);
  }

  // Discards the unused pages before the lent range at `next`, which may be the end.
  void discard_gap_before(std::map<size_t, size_t>::const_iterator next) {
    const size_t begin = next == lent.begin() ? SegmentMapping::kFirstOffset : std::prev(next)->second;
    mapping.discard(begin, next == lent.end() ? capacity : next->first);
  }

  void take_back(size_t offset) {
    const auto next = lent.erase(lent.find(offset));
    if (closed_by_worker) discard_gap_before(next);
    return_to_worker_if_unused();
  }

  SegmentMapping mapping;
  const size_t capacity;
  std::map<size_t, size_t> lent;  // the begin and end of each range that is a tensor's storage
  bool being_read = false;
  bool closed_by_worker = false;
};

namespace {

// A range that this process has dropped, and that a forked child may still read.
struct InheritedRange {
  std::weak_ptr<CachedSegment> segment;
  size_t offset;
};

struct SegmentCache {
  std::shared_ptr<CachedSegment> find_or_map(const SegmentId& id) {
    if (const auto found = segments.find(id); found != segments.end()) return found->second;
    sweep();  // a new segment often replaces one that the user keeps, and a fast loop would outrun the sweeper
    const Descriptor file = open_segment(id);
    TORCH_CHECK(file.number >= 0 || errno != ENOENT, "DataLoader worker (pid ", id.pid,
                ") ended before its batch was read.");
    if (file.number < 0) throw_shared_memory_error("open", id.capacity);
    keep_sweeping();
    return segments.emplace(id, std::make_shared<CachedSegment>(file, id.capacity)).first->second;
  }

  void keep_sweeping() {
    if (!sweeping) sweeper->submit([this] { sweep_until_empty(); });
    sweeping = true;
  }

  // Forgets the segments that their workers have closed, and discards their unused pages. Unmapping alone would not
  // free those, because forked children may have inherited the mapping.
  void sweep() {
    std::erase_if(segments, [](const auto& entry) {
      CachedSegment& segment = *entry.second;
      if (segment.being_read || !is_closed(entry.first)) return false;
      segment.closed_by_worker = true;
      segment.mapping.retire();
      for (auto range = segment.lent.begin(); range != segment.lent.end(); ++range) segment.discard_gap_before(range);
      segment.discard_gap_before(segment.lent.end());
      return true;
    });
  }

  // Note [Fork with a shared batch]
  void take_back_inherited() {
    std::erase_if(inherited, [](const auto& entry) {
      const auto& [forks, ranges] = entry;
      if (!children_have_ended(forks))
        return std::ranges::all_of(ranges, [](const InheritedRange& range) { return range.segment.expired(); });
      for (const InheritedRange& range : ranges) {
        if (const auto segment = range.segment.lock()) segment->take_back(range.offset);
      }
      return true;
    });
  }

  // Nobody tells this process when a worker ends or closes a segment, so it has to look.
  void sweep_until_empty() {
    while (true) {
      std::this_thread::sleep_for(kSweepInterval);
      const std::scoped_lock lock(mutex);
      sweep();
      take_back_inherited();
      sweeping = !segments.empty() || !inherited.empty();
      if (!sweeping) return;
    }
  }

  std::mutex mutex;
  std::map<SegmentId, std::shared_ptr<CachedSegment>> segments;  // those that their workers have open
  std::map<Forks, std::vector<InheritedRange>> inherited;
  bool sweeping = false;
  const std::shared_ptr<Worker> sweeper = std::make_shared<Worker>(Worker::Settings{"ferry-segments"});
};

SegmentCache& segment_cache() { return per_process<SegmentCache>(); }

// A range of a segment that serves as a tensor's storage.
class LentRange {
 public:
  LentRange(std::shared_ptr<CachedSegment> segment, size_t offset, size_t bytes)
      : segment_(std::move(segment)), offset_(offset) {
    const std::scoped_lock lock(segment_cache().mutex);
    segment_->lent.emplace(offset, offset + bytes);
  }
  LentRange(const LentRange&) = delete;
  LentRange& operator=(const LentRange&) = delete;

  ~LentRange() {
    if (!fork_guard_.in_own_process()) return;
    const std::scoped_lock lock(segment_cache().mutex);
    if (const Forks forks = fork_watch_.forks(); forks.empty()) {
      segment_->take_back(offset_);
    } else {  // Note [Fork with a shared batch]
      segment_->mapping.retire();
      segment_cache().inherited[forks].push_back({segment_, offset_});
      segment_cache().keep_sweeping();
    }
  }

 private:
  const std::shared_ptr<CachedSegment> segment_;
  const size_t offset_;
  const ForkGuard fork_guard_;
  const ForkWatch fork_watch_;
};

}  // namespace

SegmentReader::SegmentReader(const SegmentId& id) {
  const std::scoped_lock lock(segment_cache().mutex);
  segment_ = segment_cache().find_or_map(id);
  TORCH_CHECK(segment_->mapping.change_state(SegmentState::Sent, SegmentState::Received),
              "A batch from DataLoader worker (pid ", id.pid, ") has been read already, or its worker has ended.");
  segment_->being_read = true;
}

SegmentReader::~SegmentReader() {
  if (!segment_) return;
  const std::scoped_lock lock(segment_cache().mutex);
  segment_->being_read = false;
  segment_->return_to_worker_if_unused();
}

const std::byte* SegmentReader::data() const { return segment_->mapping.data(); }

c10::Storage SegmentReader::take(size_t offset, size_t bytes, size_t batch_bytes) const {
  std::byte* first = segment_->mapping.data() + offset;
  const bool is_most_of_batch = bytes >= batch_bytes - batch_bytes / 8;
  if (bytes < kSmallestLentRange || SegmentMapping::are_too_many() ||
      !(is_most_of_batch || SegmentMapping::can_discard())) {
    c10::DataPtr copy = c10::GetDefaultCPUAllocator()->allocate(bytes);
    void* memory = copy.get();
    if (bytes > 0) std::memcpy(memory, first, bytes);
    return OwningStorage<c10::DataPtr>::make(memory, bytes, std::move(copy));
  }
  return OwningStorage<LentRange>::make(first, bytes, segment_, offset, bytes);
}

void release_closed_segments() {
  const std::scoped_lock lock(segment_cache().mutex);
  segment_cache().sweep();
}

}  // namespace ferry::core
