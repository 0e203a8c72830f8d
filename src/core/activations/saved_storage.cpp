#include "core/activations/saved_storage.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <utility>

#include "core/device/lead.h"
#include "core/device/record_stream.h"
#include "core/runtime/profiler_scope.h"

namespace ferry::core {

SavedStorage::SavedStorage(Lane& lane, ActivationPool& pool, c10::Storage storage)
    : lane_(lane), pool_(pool), bytes_(storage.nbytes()), device_(std::move(storage)) {}

void SavedStorage::add_user(c10::Stream stream) {
  if (std::ranges::find(users_, stream) == users_.end()) users_.push_back(stream);
}

void SavedStorage::use() {
  const c10::Stream stream = lane_.current_stream();
  add_user(stream);
  if (is_original_ || has_waited_ == stream) return;
  copied_.block(stream);
  has_waited_ = stream;
}

void SavedStorage::copy_after_users(const std::vector<ActivationPool::Range>& ranges, bool to_host) {
  const c10::Stream side = lane_.activation_stream;
  for (const c10::Stream user : users_) {
    Event queued;
    queued.record(lane_, user);
    queued.block(side);
  }
  const c10::StreamGuard guard(side);
  has_waited_.reset();
  size_t done = 0;
  try {
    for (const ActivationPool::Range& range : ranges) {
      const Place device{device_, lane_.keys, std::exchange(done, done + range.bytes)};
      to_host ? queue_copy(range.place(), device, range.bytes) : queue_copy(device, range.place(), range.bytes);
    }
  } catch (...) {
    copied_.record(lane_, side);  // earlier ranges are under way
    throw;
  }
  copied_.record(lane_, side);
}

void SavedStorage::download() {
  const ProfilerScope scope("ferry::offload_activation");
  std::vector<ActivationPool::Range> ranges = pool_.take(bytes_);
  try {
    copy_after_users(ranges, /*to_host=*/true);
  } catch (...) {
    pool_.give_back(ranges);
    throw;
  }
  host_ = std::move(ranges);
}

void SavedStorage::upload() {
  const ProfilerScope scope("ferry::load_activation");
  users_.erase(users_.begin() + 1, users_.end());
  const c10::StreamGuard guard(users_.front());
  device_ = allocate_device(lane_, bytes_);
  is_original_ = false;
  try {
    copy_after_users(host_, /*to_host=*/false);
  } catch (...) {
    drop();
    throw;
  }
}

// Note [Freeing behind a copy]
c10::Storage SavedStorage::drop() {
  if (!copied_.was_recorded()) return std::move(device_);
  for (const c10::Stream user : users_) {
    if (user != has_waited_) copied_.block(user);
    // Nothing tells whose pool an original came from. If it is this stream's, torch's allocators ignore the call.
    if (is_original_ || user != users_.front()) record_stream(lane_, device_, user);
  }
  if (is_original_ && !lane_.allocator_records_streams) extend_lead(lane_, bytes_);
  copied_ = Event();
  return std::move(device_);
}

}  // namespace ferry::core
