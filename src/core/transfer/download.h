#pragma once

#include <condition_variable>

#include "core/memory/staging.h"
#include "core/runtime/language.h"
#include "core/transfer/results.h"

namespace ferry::core {

// Copies the leaves of `source_plan` into ordinary memory, on the caller's stream. They are final on return.
// The host waits once for as many bytes as fit in staging.
void download(Lane& lane, const SourcePlan& source_plan, bool packed, const Results& results);

// A download that the lane's worker carries out.
class AsyncDownload {
 public:
  // Snapshots the leaves on the caller's stream, and the host does not wait. The results must not be read before
  // `wait_until` has returned true. Null, with nothing started, if there is no memory for the snapshot.
  static std::shared_ptr<AsyncDownload> start(Lane& lane, const SourcePlan& source_plan, bool packed,
                                              const Results& results);

  bool wait_until(Clock::time_point deadline);
  // Throws what stopped a download that has ended.
  void check(size_t& current_leaf) const;

 private:
  void finish(std::exception_ptr error, size_t current_leaf);

  std::mutex mutex_;
  std::condition_variable ended_;
  bool done_ = false;
  std::exception_ptr error_;
  size_t current_leaf_ = kNoLeaf;
};

}  // namespace ferry::core
