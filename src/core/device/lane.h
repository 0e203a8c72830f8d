#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/DispatchKeySet.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/runtime/private_torch.h"
#include "core/runtime/process.h"

namespace ferry::core {

class Worker;

// A lane is what the engine keeps for one accelerator: its streams, its allocator and its workers. It is made on first
// use and never destroyed, so that exit makes no driver call. The whole process shares its four streams, because torch
// keeps a memory pool for each stream.
class Lane {
 public:
  // Null for a device without streams, events and pinned memory. `device` must have an index.
  static Lane* find(c10::Device device);

  // Throws in a child that was forked after any lane was made.
  static void require_unforked();

  static bool any_exists();
  static std::vector<Lane*> all();

  // Whether it is the upload or download stream of a lane. Their copies of the user's memory have ended by the time
  // that the user has that memory.
  static bool is_transfer_stream(c10::Stream stream);

  bool is_usable() const { return fork_guard_.in_own_process(); }
  c10::Stream current_stream() const { return backend_->getStream(device); }
  bool is_pinned(const void* host_memory) const;
  bool is_capturing() const;
  // What torch could still allocate, its own cache included. Empty if the allocator does not say.
  std::optional<size_t> free_memory() const;

  const c10::Device device;
  c10::Allocator* const allocator;
  const bool allocator_records_streams;  // Note [Allocators without record_stream]
  const c10::DispatchKeySet keys;
  const c10::Stream upload_stream;          // never waits for compute
  const c10::Stream download_stream;        // never waits for compute
  const c10::Stream weight_stream;          // for offload; it waits for compute, so it cannot be one of the others
  const c10::Stream activation_stream;      // for offloaded activations, in both directions; it waits for compute too
  const std::shared_ptr<Worker> worker;     // carries out background downloads
  const std::shared_ptr<Worker> uploader;   // stages the batches that are copied ahead of a loop
  const std::shared_ptr<Worker> reclaimer;  // frees memory for `record_stream`
  std::atomic<size_t> sink_snapshot_bytes{0};  // that wait for their download
  std::atomic<bool> has_run_backward{false};

 private:
  friend class LaneGuard;
  friend class Event;
  Lane(c10::Device device, c10::Allocator* allocator, c10::DispatchKeySet keys);
  static Lane* open(c10::Device device);

  const Backend* backend_;
  ForkGuard fork_guard_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<c10::Event>> spare_events_;
};

// Makes the lane's device current. Inside another guard for the same lane it does nothing, so no code between the two
// may change the device.
class LaneGuard {
 public:
  explicit LaneGuard(const Lane& lane);
  LaneGuard(const LaneGuard&) = delete;
  LaneGuard& operator=(const LaneGuard&) = delete;
  ~LaneGuard();

 private:
  const Lane& lane_;
  const Lane* outer_;
  c10::Device original_;
};

bool is_present(c10::Device device);

// Throws unless this process can use `device`.
void require_device(c10::Device device);

// Gives an accelerator without an index the calling thread's current one.
c10::Device resolve(c10::Device device);

// Where c10 cannot tell whether the current CUDA stream is capturing a graph, this is asked instead.
void set_capture_probe(bool (*probe)());

}  // namespace ferry::core
