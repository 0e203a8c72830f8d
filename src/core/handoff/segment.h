// A segment is an anonymous shared-memory file in which a loader's worker hands one batch at a time to the loader's
// process. It has no name in /dev/shm, so it is not bound by that folder's size and cannot outlive its processes.
#pragma once

#include <atomic>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>

#include "core/memory/tensors.h"

namespace ferry::core {

// How another process finds a segment: as /proc/`pid`/fd/`descriptor`, for as long as the worker keeps that open.
struct SegmentId {
  int32_t pid;
  int32_t descriptor;
  uint64_t inode;
  size_t capacity;

  auto operator<=>(const SegmentId&) const = default;
};

// Whose turn it is. The state lies at the start of the segment, where both processes see it.
enum class SegmentState : uint32_t {
  Free,      // the worker may write
  Sent,      // it holds a batch that the loader has not read yet
  Received,  // the loader's tensors lie in it
  Retired,   // it must never be written again
};

// A file descriptor, closed at the end of its life.
class Descriptor {
 public:
  explicit Descriptor(int number) : number(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  const int number;
};

// A segment, mapped into this process. The mapping needs no descriptor.
class SegmentMapping {
 public:
  static constexpr size_t kFirstOffset = kAlignment;  // batches begin after the state

  SegmentMapping(const Descriptor& file, size_t capacity);
  SegmentMapping(const SegmentMapping&) = delete;
  SegmentMapping& operator=(const SegmentMapping&) = delete;
  ~SegmentMapping();

  std::byte* data() const { return data_; }
  SegmentState state() const { return state_word().load(); }
  // False, with nothing changed, unless the state was `from`.
  bool change_state(SegmentState from, SegmentState to) const { return state_word().compare_exchange_strong(from, to); }
  void retire() const { state_word().store(SegmentState::Retired); }

  // Backs [begin, end) with memory now, so that a lack of it is an error here and not a signal at the first write.
  void commit(size_t begin, size_t end) const;
  // Gives the whole pages within [begin, end) back to the system, in every process that maps them, and may unmap them
  // in this one. They must never be used again.
  void discard(size_t begin, size_t end);

  // False under a kernel that cannot free a part of a shared file, such as gVisor's.
  static bool can_discard();
  // Whether the segments have so many mappings that the process should make no more than it must.
  static bool are_too_many();

 private:
  std::atomic_ref<SegmentState> state_word() const { return std::atomic_ref(*reinterpret_cast<SegmentState*>(data_)); }

  std::byte* data_;
  std::map<size_t, size_t> pieces_;  // the begin and end of each part that is still mapped
};

// Opens a worker's segment. The number is negative, and errno is set, on failure.
Descriptor open_segment(const SegmentId& id);

// Whether the worker has closed the segment, or has ended.
bool is_closed(const SegmentId& id);

// Throws an error that says which `action` failed for `bytes` of shared memory, with the reason that errno gives.
[[noreturn]] void throw_shared_memory_error(const char* action, size_t bytes);

}  // namespace ferry::core
