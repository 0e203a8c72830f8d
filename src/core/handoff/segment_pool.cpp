#include "core/handoff/segment_pool.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace ferry::core {
namespace {

constexpr size_t kCommitStep = size_t{256} << 10;
// A segment is closed once this many of the worker's batches have not needed it: soon if the user holds a tensor in it,
// later if it is far too large, and last if it is only spare. Filling a new one costs several times a batch's copy.
constexpr uint64_t kKeptAfter = 8;
constexpr uint64_t kOversizedAfter = 16;
constexpr uint64_t kSpareAfter = 128;

int create_shared_file() { return memfd_create("torchferry", MFD_CLOEXEC); }

SegmentId resize_shared_file(const Descriptor& file, size_t capacity) {
  struct stat status{};
  if (file.number < 0 || ftruncate(file.number, static_cast<off_t>(capacity)) != 0 ||
      fstat(file.number, &status) != 0) {
    throw_shared_memory_error("create", capacity);
  }
  return {getpid(), file.number, status.st_ino, capacity};
}

// The kernel would go on allocating shared memory until it had to kill a process.
void refuse_more_than_the_machine_has(size_t bytes) {
  if (bytes / getpagesize() < static_cast<size_t>(sysconf(_SC_PHYS_PAGES))) return;
  errno = ENOMEM;
  throw_shared_memory_error("allocate", bytes);
}

}  // namespace

Segment::Segment(size_t capacity)
    : file_(create_shared_file()), id(resize_shared_file(file_, capacity)), mapping(file_, capacity) {}

size_t Segment::allocate(size_t bytes) {
  const size_t offset = align_up(used_);
  if (offset + bytes > committed_) {
    const size_t end = align_up(offset + bytes, kCommitStep);
    mapping.commit(committed_, end);
    committed_ = end;
  }
  used_ = offset + bytes;
  return offset;
}

bool Segment::suits(size_t bytes) const {
  return bytes <= id.capacity && committed_ <= 4 * std::max(bytes, kCommitStep);
}

std::shared_ptr<Segment> SegmentPool::acquire(size_t bytes, size_t written) {
  refuse_more_than_the_machine_has(bytes + written);

  // The batch is likely to be as large as the last one, and then it should not need a further segment.
  const size_t likely = std::max(bytes, last_batch_bytes_ - std::min(written, last_batch_bytes_));
  const size_t wanted = SegmentMapping::kFirstOffset + likely;
  const std::shared_ptr<Segment>* smallest = nullptr;
  for (const auto& segment : segments_) {
    const bool is_free = segment.use_count() == 1 && segment->mapping.state() == SegmentState::Free;
    if (!is_free || segment->id.capacity < wanted) continue;
    if (smallest == nullptr || segment->id.capacity < (*smallest)->id.capacity) smallest = &segment;
  }
  if (smallest == nullptr) {
    smallest = &segments_.emplace_back(std::make_shared<Segment>(align_up(2 * std::max(wanted, written), kCommitStep)));
    (*smallest)->last_needed_ = batches_;
  }
  (*smallest)->used_ = SegmentMapping::kFirstOffset;
  return *smallest;
}

void SegmentPool::send(std::span<const std::shared_ptr<Segment>> segments) {
  ++batches_;
  std::erase_if(segments_,
                [this](const auto& segment) { return segment.use_count() == 1 && !is_worth_keeping(*segment); });
  last_batch_bytes_ = 0;
  for (const auto& segment : segments) {
    last_batch_bytes_ += segment->used_;
    if (segment->suits(segment->used_)) segment->last_needed_ = batches_;
    segment->mapping.change_state(SegmentState::Free, SegmentState::Sent);
  }
}

bool SegmentPool::is_worth_keeping(const Segment& segment) const {
  const SegmentState state = segment.mapping.state();
  if (state == SegmentState::Sent) return true;  // the loader may have yet to open it
  if (state == SegmentState::Retired) return false;
  const uint64_t unneeded_for = batches_ - segment.last_needed_;
  if (state == SegmentState::Received) return unneeded_for < kKeptAfter;
  return unneeded_for < (segment.suits(last_batch_bytes_) ? kSpareAfter : kOversizedAfter);
}

bool can_share_segments() {
  const Descriptor file(create_shared_file());
  if (prctl(PR_GET_DUMPABLE) != 1 || (file.number < 0 && (errno == ENOSYS || errno == EPERM))) return false;
  return open_segment(resize_shared_file(file, 0)).number >= 0;
}

}  // namespace ferry::core
