#include "core/weights/checkpoint_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "core/memory/staging.h"
#include "core/runtime/language.h"
#include "core/runtime/parallel_for.h"

namespace ferry::core {
namespace {

constexpr size_t kBytesPerRead = size_t{256} << 10;
constexpr size_t kBytesPerHostChunk = size_t{4} << 20;
constexpr std::chrono::milliseconds kBetweenInterruptChecks{50};  // a check may have to wait for the GIL

constexpr const char* kNoScratchSpace =
    "A changed weight has no room in host_budget, and goes to a temporary file. Raise host_budget, or set TMPDIR to a "
    "folder with room. Cannot write ";

struct FileRead {
  const CheckpointFile* file;
  size_t offset, bytes;
  size_t place;  // in the destination
};

// Splits the weights into reads that threads can share, none of more than `most` bytes.
std::vector<FileRead> split_into_reads(std::span<const PlacedRanges> weights, size_t most) {
  std::vector<FileRead> reads;
  for (const PlacedRanges& weight : weights) {
    size_t place = weight.offset;
    for (const FileRange& range : weight.ranges) {
      for (size_t done = 0; done < range.bytes; done += most) {
        reads.push_back({range.file.get(), range.offset + done, std::min(most, range.bytes - done), place + done});
      }
      place += range.bytes;
    }
  }
  return reads;
}

size_t extent_of(std::span<const FileRead> chunk) {
  return chunk.back().place + chunk.back().bytes - chunk.front().place;
}

// Removes and returns a chunk: the first reads that fill at most `most` adjacent bytes, and at least one read.
std::span<const FileRead> take_chunk(std::span<const FileRead>& reads, size_t most, size_t largest_gap) {
  size_t count = 1;
  for (; count < reads.size(); ++count) {
    const size_t end = reads[count - 1].place + reads[count - 1].bytes;
    const bool is_adjacent = reads[count].place >= end && reads[count].place - end <= largest_gap;
    if (!is_adjacent || extent_of(reads.first(count + 1)) > most) break;
  }
  return std::exchange(reads, reads.subspan(count)).first(count);
}

// Reads a chunk into `to` on the copy threads. Returns false if it was cancelled, which may leave gaps.
bool read_chunk(std::span<const FileRead> chunk, std::byte* to, const std::atomic<bool>& cancelled) {
  std::atomic<bool> skipped = false;
  std::mutex error_mutex;
  std::exception_ptr error;
  const auto read_one = [&](size_t index) {
    const FileRead& read = chunk[index];
    try {
      if (cancelled) skipped = true;
      if (!skipped) read.file->read(read.offset, {to + (read.place - chunk.front().place), read.bytes});
    } catch (...) {
      const std::scoped_lock lock(error_mutex);
      error = std::current_exception();
      skipped = true;
    }
  };
  if (extent_of(chunk) > kBytesPerRead) {
    parallel_for(chunk.size(), read_one);
  } else {
    for (size_t index = 0; index < chunk.size(); ++index) read_one(index);
  }
  if (error) std::rethrow_exception(error);
  for (size_t index = 0; index < chunk.size(); ++index) {
    if (index == 0 || chunk[index].file != chunk[index - 1].file) chunk[index].file->require_unchanged();
  }
  return !skipped;
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer. With it, a lease is broken but not waited for.
int open_for_reading(const std::string& path) {
  while (true) {
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor >= 0 || errno != EWOULDBLOCK) return descriptor;
    std::this_thread::sleep_for(kBetweenInterruptChecks);
    language().check_interrupts();
  }
}

// Each file of a checkpoint stays open. The usual soft limit of 1,024 must not stop that, nor the program's own files.
void keep_descriptors_free(int latest) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || static_cast<rlim_t>(latest) < limit.rlim_cur / 2) return;
  limit.rlim_cur = std::min(2 * limit.rlim_cur, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::string scratch_pattern() {
  const char* folder = std::getenv("TMPDIR");  // NOLINT(concurrency-mt-unsafe): as any library reads it
  return std::string(folder != nullptr && *folder != 0 ? folder : "/var/tmp") + "/torchferry-XXXXXX";
}

}  // namespace

CheckpointFile::CheckpointFile(Scratch)
    : path_(scratch_pattern()), descriptor_(mkostemp(path_.data(), O_CLOEXEC)), is_scratch_(true) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), kNoScratchSpace + path_);
  unlink(path_.c_str());
}

void CheckpointFile::write(size_t offset, std::span<const std::byte> from) {
  while (!from.empty()) {
    const ssize_t count = pwrite(descriptor_, from.data(), from.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw std::system_error(errno, std::generic_category(), kNoScratchSpace + path_);
    offset += static_cast<size_t>(count);
    from = from.subspan(static_cast<size_t>(count));
  }
}

CheckpointFile::CheckpointFile(std::string path) : path_(std::move(path)), descriptor_(open_for_reading(path_)) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "Cannot open " + path_);
  if (fstat(descriptor_, &opened_) != 0 || !S_ISREG(opened_.st_mode)) {
    close(descriptor_);
    TORCH_CHECK_VALUE(false, path_, " is not a regular file.");
  }
  keep_descriptors_free(descriptor_);
}

CheckpointFile::~CheckpointFile() { close(descriptor_); }

void CheckpointFile::read(size_t offset, std::span<std::byte> to) const {
  while (!to.empty()) {
    const ssize_t count = pread(descriptor_, to.data(), to.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw std::system_error(errno, std::generic_category(), "Cannot read " + path_);
    if (count == 0) require_unchanged();
    TORCH_CHECK_VALUE(count > 0, path_, " ends before byte ", offset + to.size(), ".");
    offset += static_cast<size_t>(count);
    to = to.subspan(static_cast<size_t>(count));
  }
}

// A file that has been moved, replaced or deleted is still good, since it is open.
void CheckpointFile::require_unchanged() const {
  if (is_scratch_) return;
  struct stat now = {};
  if (fstat(descriptor_, &now) != 0) {
    throw std::system_error(errno, std::generic_category(), "Cannot read " + path_);
  }
  TORCH_CHECK_VALUE(
      now.st_size == opened_.st_size && now.st_mtim.tv_sec == opened_.st_mtim.tv_sec &&
          now.st_mtim.tv_nsec == opened_.st_mtim.tv_nsec,
      path_,
      " has changed since the model was offloaded. Load the model again, and save it to another folder next time.");
}

std::vector<FileRange> cut(std::span<const FileRange> ranges, size_t offset, size_t bytes) {
  std::vector<FileRange> parts;
  for (const FileRange& range : ranges) {
    const size_t skipped = std::min(offset, range.bytes);
    const size_t taken = std::min(bytes, range.bytes - skipped);
    if (taken > 0) parts.push_back({range.file, range.offset + skipped, taken});
    offset -= skipped;
    bytes -= taken;
    if (bytes == 0) break;
  }
  return parts;
}

void read_from_files(std::span<const FileRange> ranges, std::span<std::byte> to) {
  const PlacedRanges whole{ranges, 0};
  const std::vector<FileRead> reads = split_into_reads({&whole, 1}, kBytesPerRead);
  TORCH_CHECK_VALUE((reads.empty() ? 0 : extent_of(reads)) == to.size(), "The ranges do not add up to ", to.size(),
                    " bytes.");
  const std::atomic<bool> never_cancelled = false;
  Clock::time_point checked = Clock::now();
  for (std::span<const FileRead> left = reads; !left.empty();) {
    const std::span<const FileRead> chunk = take_chunk(left, kBytesPerHostChunk, 0);
    read_chunk(chunk, to.data() + chunk.front().place, never_cancelled);
    if (Clock::now() - checked < kBetweenInterruptChecks) continue;
    language().check_interrupts();
    checked = Clock::now();
  }
}

void send_from_files(Lane& lane, c10::Stream stream, std::span<const PlacedRanges> weights, const Place& to,
                     size_t largest_gap, const std::atomic<bool>& cancelled) {
  const std::vector<FileRead> reads = split_into_reads(weights, std::min(kBytesPerRead, staging_block_bytes()));
  for (std::span<const FileRead> left = reads; !left.empty() && !cancelled;) {
    const std::span<const FileRead> chunk = take_chunk(left, staging_block_bytes(), largest_gap);
    Lease lease = Lease::take(Direction::Up, lane, stream, extent_of(chunk));
    if (read_chunk(chunk, lease.data(), cancelled)) lease.send(to + chunk.front().place, extent_of(chunk));
  }
}

}  // namespace ferry::core
