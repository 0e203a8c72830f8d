#include "core/handoff/segment.h"

#include <c10/util/error.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace ferry::core {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older C libraries lack

// Linux allows a process 65,530 mappings by default, and a hole in one makes two.
constexpr size_t kMostPieces = 16384;
constexpr size_t kSmallestHole = size_t{256} << 10;

std::atomic<size_t> mapped_pieces{0};

size_t page_size() { return static_cast<size_t>(getpagesize()); }

std::string proc_path(const SegmentId& id) { return c10::str("/proc/", id.pid, "/fd/", id.descriptor); }

}  // namespace

Descriptor::~Descriptor() {
  if (number >= 0) close(number);
}

SegmentMapping::SegmentMapping(const Descriptor& file, size_t capacity)
    : data_(static_cast<std::byte*>(mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_SHARED, file.number, 0))),
      pieces_{{0, capacity}} {
  if (data_ == MAP_FAILED) throw_shared_memory_error("map", capacity);
  ++mapped_pieces;
}

SegmentMapping::~SegmentMapping() {
  for (const auto& [begin, end] : pieces_) munmap(data_ + begin, end - begin);
  mapped_pieces -= pieces_.size();
}

void SegmentMapping::commit(size_t begin, size_t end) const {
  const size_t first = begin / page_size() * page_size();
  // Before Linux 5.14 this is EINVAL, and the pages are allocated as they are written.
  if (madvise(data_ + first, end - first, kPopulateWrite) == 0 || errno == EINVAL) return;
  errno = ENOMEM;  // EFAULT also means that
  throw_shared_memory_error("allocate", end - begin);
}

void SegmentMapping::discard(size_t begin, size_t end) {
  begin = align_up(begin, page_size());
  end = end / page_size() * page_size();
  // From the last piece that reaches into the range to the first.
  for (size_t before = end; before > begin;) {
    const auto [piece_begin, piece_end] = *std::prev(pieces_.lower_bound(before));
    before = piece_begin;
    const size_t first = std::max(begin, piece_begin);
    const size_t last = std::min(end, piece_end);
    if (first >= last) continue;
    madvise(data_ + first, last - first, MADV_REMOVE);
    const bool makes_hole = piece_begin < first && last < piece_end;
    if (makes_hole && (last - first < kSmallestHole || are_too_many())) continue;
    if (munmap(data_ + first, last - first) != 0) continue;
    mapped_pieces -= pieces_.size();
    pieces_.erase(piece_begin);
    if (piece_begin < first) pieces_.emplace(piece_begin, first);
    if (last < piece_end) pieces_.emplace(last, piece_end);
    mapped_pieces += pieces_.size();
  }
}

bool SegmentMapping::can_discard() {
  static const bool can = [] {
    void* page = mmap(nullptr, page_size(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) return false;
    const bool removed = madvise(page, page_size(), MADV_REMOVE) == 0;
    munmap(page, page_size());
    return removed;
  }();
  return can;
}

bool SegmentMapping::are_too_many() { return mapped_pieces > kMostPieces; }

Descriptor open_segment(const SegmentId& id) {
  if (is_closed(id)) {  // the path may lead to some other file by now
    errno = ENOENT;
    return Descriptor(-1);
  }
  return Descriptor(open(proc_path(id).c_str(), O_RDWR | O_CLOEXEC));
}

bool is_closed(const SegmentId& id) {
  struct stat status{};
  if (stat(proc_path(id).c_str(), &status) != 0) return errno == ENOENT || errno == ESRCH;
  return status.st_ino != id.inode;
}

void throw_shared_memory_error(const char* action, size_t bytes) {
  const int code = errno;
  const std::string message = c10::str("torchferry could not ", action, " ", bytes,
                                       " bytes of shared memory for a batch: ", c10::utils::str_error(code), ".");
  TORCH_CHECK_WITH(OutOfMemoryError, code != ENOMEM, message,
                   " Use smaller batches, fewer workers or a lower prefetch_factor, or keep fewer batches.");
  TORCH_CHECK(false, message);
}

}  // namespace ferry::core
