#pragma once

#include <atomic>
#include <future>

#include "core/runtime/worker.h"
#include "core/weights/row_sender.h"

namespace ferry::core {

// One unit on its way to the device.
struct UnitLoad {
  size_t unit = 0;
  RowSelection selection;
  uint64_t revision = 0;  // moves whenever the unit's values may have changed
  Arena memory;
  size_t offset = 0;
  std::vector<Event> displaced_reads;  // the last reads of the slots that this load overwrites
  bool through_staging = false;        // even from a pinned slab: Note [Shared weights]
  std::atomic<bool> unwanted{false};

  std::shared_future<void> queued;  // ready once the copies are queued or have failed; then the next two are final
  Event arrived;
  std::exception_ptr error;
};

// Queues loads on the weight stream, in the order given. A load from pinned slabs takes no host time, so the caller
// queues it. If any weight needs staging, a worker queues all loads, so that reading overlaps the caller's own work.
// Only `finish_work` may run concurrently with another call.
class UnitUploader final : public Task, public std::enable_shared_from_this<UnitUploader> {
 public:
  UnitUploader(Lane& lane, std::shared_ptr<const WeightStore> store);

  // Starts the worker if the store needs one. That may take the language's lock, so the caller holds no mutex.
  void start();
  // Before the first load.
  void set_caches(std::span<const size_t> capacities, Arena memory);
  // After `wait_for_loads`.
  void drop_caches() { rows_.reset(); }
  void submit(const std::shared_ptr<UnitLoad>& load);
  // Ready once the worker has queued the latest load. It is invalid if the worker never had one.
  std::shared_future<void> latest() const { return latest_; }
  // The host waits until nothing reads the store, on the host or on the device.
  void wait_for_loads();
  // Ends the worker after the submitted loads. The owner calls it before it drops the uploader.
  void stop();
  void finish_work() override;

  LoadCounts counts;

 private:
  void queue(UnitLoad& load);

  Lane& lane_;
  const std::shared_ptr<const WeightStore> store_;
  const std::shared_ptr<Worker> worker_;
  std::optional<RowSender> rows_;
  bool uses_worker_ = false;
  std::shared_future<void> latest_;
};

}  // namespace ferry::core
