#include "core/handoff/segment.h"

#include <c10/util/error.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

namespace ferry::core {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older C libraries lack

size_t page_size() { return static_cast<size_t>(getpagesize()); }

std::string proc_path(const SegmentId& id) { return c10::str("/proc/", id.pid, "/fd/", id.descriptor); }

}  // namespace

Descriptor::~Descriptor() {
  if (number >= 0) close(number);
}

SegmentMapping::SegmentMapping(const Descriptor& file, size_t capacity)
    : data_(static_cast<std::byte*>(mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_SHARED, file.number, 0))),
      capacity_(capacity) {
  if (data_ == MAP_FAILED) throw_shared_memory_error("map", capacity);
}

SegmentMapping::~SegmentMapping() { munmap(data_, capacity_); }

void SegmentMapping::commit(size_t begin, size_t end) const {
  const size_t first = begin / page_size() * page_size();
  // Before Linux 5.14 this is EINVAL, and the pages are allocated as they are written.
  if (madvise(data_ + first, end - first, kPopulateWrite) == 0 || errno == EINVAL) return;
  errno = ENOMEM;  // EFAULT also means that
  throw_shared_memory_error("allocate", end - begin);
}

void SegmentMapping::discard(size_t begin, size_t end) const {
  const size_t first = align_up(begin, page_size());
  const size_t last = end / page_size() * page_size();
  if (first < last) madvise(data_ + first, last - first, MADV_REMOVE);
}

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
