#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "sim/checker/region.h"
#include "sim/model/memory_block.h"

namespace ferry::sim {

struct GuardedRange;

// A range of bytes, and whether it is written or only read.
struct ByteAccess {
  Bytes range;
  bool writes;
};

// Protects the pages of a pinned block. A copy in flight *claims* its bytes, and the host faults on the pages of a
// claim: on any access if the copy writes them, and on a write if it reads them.
// Pages that a registered block shares with other memory are never protected. A forked child starts with all pages
// open.
class PageGuard {
 public:
  explicit PageGuard(const MemoryBlock& block);
  PageGuard(const PageGuard&) = delete;
  PageGuard& operator=(const PageGuard&) = delete;
  ~PageGuard();

  // A new claim protects its pages again, even after `give_up`.
  void add(ByteAccess claim);
  void remove(ByteAccess claim);
  // Lets the access through, claims or not, until `conceal`.
  void expose(ByteAccess access);
  void conceal(Bytes range);
  // Leaves the page of `address` open.
  void give_up(const std::byte* address);
  // Counts a fault on the page of `address` that was no race. False once there have been too many.
  bool tolerate(const std::byte* address);
  bool readable(const std::byte* address) const { return pages_[page_of(address)].rights != kNone; }
  bool idle() const { return claims_.empty() && exposed_.empty(); }

  // Whether any block has a guard. Needs no lock.
  static bool any();

 private:
  enum Rights : uint8_t { kNone, kRead, kAll };
  struct Page {
    Rights rights = kAll;
    uint16_t faults = 0;
  };

  size_t page_of(const std::byte* address) const { return (address - start_) / page_size(); }
  std::span<Page> pages_of(Bytes range);
  void refresh(Bytes range);

  std::byte* start_;  // Of the block's first page.
  Bytes own_;         // The pages that lie wholly in the block.
  GuardedRange* listed_;
  std::vector<Page> pages_;
  std::vector<ByteAccess> claims_;
  std::vector<ByteAccess> exposed_;
};

}  // namespace ferry::sim
