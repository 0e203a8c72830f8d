#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "core/offload/store.h"

namespace ferry::core {

// One unit on its way to the device.
struct UnitLoad {
  size_t unit = 0;
  Arena memory;
  size_t offset = 0;
  std::vector<Event> last_reads;  // of what lay there before
  std::atomic<bool> unwanted{false};

  // Final once the loader has waited for the load.
  Event arrived;
  std::exception_ptr error;
  bool queued = false;
};

// Queues loads on the weight stream, in the order given. Those from pinned slabs cost the host nothing and are queued
// at once. If any weight needs staging, a thread does it all, so that reading overlaps the caller's own work.
class UnitLoader final : public Task, public std::enable_shared_from_this<UnitLoader> {
 public:
  UnitLoader(Lane& lane, std::shared_ptr<const WeightStore> store) : lane_(lane), store_(std::move(store)) {}

  void submit(std::shared_ptr<UnitLoad> load);
  // The host waits until the load has failed or its copies are queued, not for the copies.
  void wait_for(const UnitLoad& load);
  // The host waits until nothing reads the store, on the host or on the device.
  void wait_for_loads();
  // Ends the thread once it has seen to what is submitted. The owner calls it before it lets go.
  void finish_work() override;

 private:
  void serve();
  void queue(UnitLoad& load) const;

  Lane& lane_;
  const std::shared_ptr<const WeightStore> store_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<UnitLoad>> waiting_;  // the first may be under way
  bool running_ = false;
  bool stopped_ = false;
};

}  // namespace ferry::core
