#include "address_space.h"

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <iterator>

namespace standin {
namespace {

constexpr size_t kWindowBytes = size_t{1} << 40U;
constexpr size_t kSpacing = size_t{2} << 20U;

std::byte* map_windows() {
  void* base = mmap(nullptr, 2 * kWindowBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  auto* front = static_cast<std::byte*>(base);
  if (base == MAP_FAILED || mprotect(front + kWindowBytes, kWindowBytes, PROT_READ | PROT_WRITE) != 0) {
    std::perror("standin: cannot reserve 2 TiB of addresses; check `ulimit -v` and vm.overcommit_memory");
    std::abort();
  }
  return front;
}

}  // namespace

void Ranges::add(const void* start, Range range) {
  by_start_[static_cast<const std::byte*>(start)] = range;
  total_bytes_ += range.bytes;
}

std::optional<Range> Ranges::remove(const void* start) {
  const auto node = by_start_.extract(static_cast<const std::byte*>(start));
  if (node.empty()) return std::nullopt;
  total_bytes_ -= node.mapped().bytes;
  return node.mapped();
}

const Range* Ranges::containing(const void* address) const {
  const auto* byte = static_cast<const std::byte*>(address);
  const auto after = by_start_.upper_bound(byte);
  if (after == by_start_.begin()) return nullptr;
  const auto& [start, range] = *std::prev(after);
  return byte < start + range.bytes ? &range : nullptr;
}

AddressSpace::AddressSpace() : base_(map_windows()) {}

void* AddressSpace::allocate(Range range) {
  if (range.bytes > kCapacity - allocations.total_bytes()) return nullptr;
  const size_t stride = range.bytes - range.bytes % kSpacing + kSpacing;
  if (stride > kWindowBytes - next_) return nullptr;
  std::byte* address = base_ + next_;
  next_ += stride;
  allocations.add(address, range);
  return address;
}

void AddressSpace::release(void* address) {
  if (const auto range = allocations.remove(address)) madvise(bytes_at(address), range->bytes, MADV_DONTNEED);
}

bool AddressSpace::is_device(const void* address) const { return address >= base_ && address < base_ + kWindowBytes; }

std::byte* AddressSpace::bytes_at(const void* address) const {
  return static_cast<std::byte*>(const_cast<void*>(address)) + (is_device(address) ? kWindowBytes : 0);
}

}  // namespace standin
