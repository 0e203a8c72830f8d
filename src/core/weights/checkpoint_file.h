// Reads byte ranges of checkpoint files. Nothing is mapped, so a file may be larger than memory, and one that is
// overwritten gives an error where a mapping would give SIGBUS.
#pragma once

#include <sys/stat.h>

#include <atomic>
#include <memory>
#include <span>
#include <string>

#include "core/memory/tensors.h"

namespace ferry::core {

// An open file. Any number of threads may read it at once.
class CheckpointFile {
 public:
  // Throws std::system_error if the file cannot be opened.
  explicit CheckpointFile(std::string path);
  // An empty file without a name, in TMPDIR or else in /var/tmp, since /tmp is often memory.
  struct Scratch {};
  explicit CheckpointFile(Scratch);
  CheckpointFile(const CheckpointFile&) = delete;
  CheckpointFile& operator=(const CheckpointFile&) = delete;
  ~CheckpointFile();

  const std::string& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  size_t size() const { return static_cast<size_t>(opened_.st_size); }

  // Fills `to` from `offset` on. The bytes may be trusted once `require_unchanged` has passed afterwards.
  void read(size_t offset, std::span<std::byte> to) const;
  // Throws if the file has been written to since it was opened, to judge by its size and modification time.
  void require_unchanged() const;
  // For a scratch file. Nothing reads these bytes meanwhile.
  void write(size_t offset, std::span<const std::byte> from);

 private:
  std::string path_;
  const int descriptor_;
  const bool is_scratch_ = false;
  struct stat opened_ = {};
};

struct FileRange {
  std::shared_ptr<const CheckpointFile> file;
  size_t offset, bytes;
};

// The bytes of one weight, and where they go.
struct PlacedRanges {
  std::span<const FileRange> ranges;
  size_t offset;
};

// Some bytes of the ranges, laid end to end.
std::vector<FileRange> cut(std::span<const FileRange> ranges, size_t offset, size_t bytes);

// Reads the ranges, laid end to end, into `to`, which has their size. Ctrl-C interrupts it.
void read_from_files(std::span<const FileRange> ranges, std::span<std::byte> to);

// Reads the weights straight into staging, and queues a copy of each to its offset from `to` on `stream`, which is
// current. Neighbours share a copy if at most `largest_gap` bytes lie between them, and those bytes are overwritten.
// The host waits for the disk and for staging space. Returns early once `cancelled` is true.
void send_from_files(Lane& lane, c10::Stream stream, std::span<const PlacedRanges> weights, const Place& to,
                     size_t largest_gap, const std::atomic<bool>& cancelled);

}  // namespace ferry::core
