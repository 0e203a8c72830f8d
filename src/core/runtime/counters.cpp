#include "core/runtime/counters.h"

#include <ferry/stats.h>

#include <atomic>

namespace ferry {
namespace {

std::atomic<int64_t> total_copies, total_bytes, total_host_waits, held_staging, held_pinned;
thread_local bool in_background = false;

}  // namespace

void core::count_copy(size_t bytes) {
  total_copies.fetch_add(1, std::memory_order_relaxed);
  total_bytes.fetch_add(static_cast<int64_t>(bytes), std::memory_order_relaxed);
}

void core::count_host_wait() {
  if (!in_background) total_host_waits.fetch_add(1, std::memory_order_relaxed);
}

void core::count_staging(int64_t change) { held_staging.fetch_add(change, std::memory_order_relaxed); }

void core::count_pinned(int64_t change) { held_pinned.fetch_add(change, std::memory_order_relaxed); }

void core::mark_background_thread() { in_background = true; }

bool core::is_background_thread() { return in_background; }

Stats stats() { return {total_copies, total_bytes, total_host_waits, held_staging, held_pinned}; }

}  // namespace ferry
