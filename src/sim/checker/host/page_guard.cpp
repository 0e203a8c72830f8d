#include "sim/checker/host/page_guard.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>

namespace ferry::sim {

// The guarded blocks are also kept in a list that is valid at every instant, because a forked child cannot trust the
// machine. Entries are reused and never freed.
struct GuardedRange {
  std::atomic<std::byte*> data;  // Null while the entry is unused.
  size_t size;
  GuardedRange* next;
};

namespace {

// How many harmless faults a page takes before it is left open. This lets a loop visit a whole page byte by byte.
constexpr uint16_t kMostFaults = 8192;

std::atomic<int> live_guards{0};
std::atomic<GuardedRange*> guarded_ranges{nullptr};

void open_all_pages() {
  for (const GuardedRange* range = guarded_ranges; range != nullptr; range = range->next) {
    if (range->data != nullptr) mprotect(range->data, range->size, PROT_READ | PROT_WRITE);
  }
}

[[maybe_unused]] const int opens_pages_in_children = pthread_atfork(nullptr, nullptr, open_all_pages);

std::byte* page_start(std::byte* address) { return address - std::bit_cast<uintptr_t>(address) % page_size(); }

Bytes whole_pages(const MemoryBlock& block) {
  std::byte* first = page_start(block.data + page_size() - 1);
  return {first, std::max(first, page_start(block.data + block.capacity))};
}

GuardedRange* list_range(Bytes pages) {
  GuardedRange* range = guarded_ranges;
  while (range != nullptr && range->data != nullptr) range = range->next;
  if (range == nullptr) guarded_ranges = range = new GuardedRange{nullptr, 0, guarded_ranges};
  range->size = pages.size();
  range->data = const_cast<std::byte*>(pages.data());
  return range;
}

template <typename Match>
void erase_first(std::vector<ByteAccess>& claims, Bytes range, const Match& match) {
  const auto found = std::find_if(claims.begin(), claims.end(), [&](const ByteAccess& claim) {
    return claim.range.data() == range.data() && claim.range.size() == range.size() && match(claim);
  });
  if (found != claims.end()) claims.erase(found);
}

}  // namespace

PageGuard::PageGuard(const MemoryBlock& block)
    : start_(page_start(block.data)),
      own_(whole_pages(block)),
      listed_(list_range(own_)),
      pages_(page_of(block.data + block.capacity - 1) + 1) {
  ++live_guards;
}

PageGuard::~PageGuard() {
  const bool was_idle = idle();
  claims_.clear();
  if (!was_idle && !own_.empty()) refresh(own_);
  listed_->data = nullptr;
  --live_guards;
}

bool PageGuard::any() { return live_guards.load(std::memory_order_relaxed) > 0; }

void PageGuard::add(ByteAccess claim) {
  claims_.push_back(claim);
  for (Page& page : pages_of(claim.range)) page.faults = 0;
  refresh(claim.range);
}

void PageGuard::remove(ByteAccess claim) {
  erase_first(claims_, claim.range, [&](const ByteAccess& other) { return other.writes == claim.writes; });
  refresh(claim.range);
}

void PageGuard::expose(ByteAccess access) {
  exposed_.push_back(access);
  refresh(access.range);
}

void PageGuard::conceal(Bytes range) {
  erase_first(exposed_, range, [](const ByteAccess&) { return true; });
  refresh(range);
}

void PageGuard::give_up(const std::byte* address) {
  pages_[page_of(address)].faults = kMostFaults;
  refresh({address, 1});
}

bool PageGuard::tolerate(const std::byte* address) {
  uint16_t& faults = pages_[page_of(address)].faults;
  if (faults < kMostFaults) ++faults;
  return faults < kMostFaults;
}

std::span<PageGuard::Page> PageGuard::pages_of(Bytes range) {
  const size_t first = page_of(range.data());
  return std::span(pages_).subspan(first, std::min(page_of(&range.back()) + 1, pages_.size()) - first);
}

void PageGuard::refresh(Bytes range) {
  const std::span<Page> pages = pages_of(range);
  std::byte* const start = start_ + page_of(range.data()) * page_size();
  std::vector<Rights> wanted(pages.size(), kAll);
  const auto for_pages = [&](const ByteAccess& claim, const auto& change) {
    if (!overlap(claim.range, {start, pages.size() * page_size()})) return;
    const size_t first = (std::max<const std::byte*>(claim.range.data(), start) - start) / page_size();
    const size_t last = std::min((&claim.range.back() - start) / page_size(), pages.size() - 1);
    for (size_t i = first; i <= last; ++i) {
      const bool may_protect = pages[i].faults < kMostFaults && overlap(own_, {start + i * page_size(), 1});
      wanted[i] = may_protect ? change(wanted[i]) : kAll;
    }
  };
  for (const ByteAccess& claim : claims_)
    for_pages(claim, [&](Rights r) { return std::min(r, claim.writes ? kNone : kRead); });
  for (const ByteAccess& claim : exposed_)
    for_pages(claim, [&](Rights r) { return std::max(r, claim.writes ? kAll : kRead); });

  constexpr std::array kProtection{PROT_NONE, PROT_READ, PROT_READ | PROT_WRITE};
  for (size_t begin = 0, end = 0; begin < pages.size(); begin = end) {
    bool changed = false;
    for (; end < pages.size() && wanted[end] == wanted[begin]; ++end) {
      changed |= std::exchange(pages[end].rights, wanted[end]) != wanted[end];
    }
    if (changed &&
        mprotect(start + begin * page_size(), (end - begin) * page_size(), kProtection[wanted[begin]]) != 0) {
      // The process is out of mappings. Opening the whole block needs none, and only loses reports.
      mprotect(const_cast<std::byte*>(own_.data()), own_.size(), kProtection[kAll]);
      std::fill(pages_.begin(), pages_.end(), Page{kAll, kMostFaults});
      return;
    }
  }
}

}  // namespace ferry::sim
