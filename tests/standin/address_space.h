// Device memory, and the record of which host memory is pinned.
//
// A device pointer leads to pages without access, so host code that follows one crashes as it would on a GPU machine.
// The bytes lie at a fixed distance behind it.
#pragma once

#include <cstddef>
#include <map>
#include <optional>

namespace standin {

// Fresh memory is full of this, so that a read that comes too early cannot look right.
inline constexpr int kPoisonByte = 0xA5;

struct Range {
  size_t bytes;
  int device;
};

// Ranges of addresses that do not overlap.
class Ranges {
 public:
  void add(const void* start, Range range);
  std::optional<Range> remove(const void* start);
  const Range* containing(const void* address) const;
  size_t total_bytes() const { return total_bytes_; }

 private:
  std::map<const std::byte*, Range> by_start_;
  size_t total_bytes_ = 0;
};

class AddressSpace {
 public:
  static constexpr size_t kCapacity = size_t{16} << 30U;  // shared by all devices

  AddressSpace();

  // Null if there is no room. An address is never handed out twice.
  void* allocate(Range range);
  void release(void* address);

  bool is_device(const void* address) const;
  // Where the bytes behind a device or host address are.
  std::byte* bytes_at(const void* address) const;

  Ranges allocations;
  Ranges pinned;

 private:
  std::byte* base_;
  size_t next_ = 0;
};

}  // namespace standin
