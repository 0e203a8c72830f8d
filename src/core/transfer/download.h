#pragma once

#include <future>

#include "core/memory/staging.h"
#include "core/runtime/language.h"
#include "core/transfer/results.h"

namespace ferry::core {

// Copies the leaves of `source_plan` to the host, on the caller's stream. They are final on return. A result that is
// defined already is filled: it must be dense, with the layout that a new one would have.
void download(Lane& lane, const SourcePlan& source_plan, const Options& options, const Results& results);

// A download that the lane's worker carries out. Dropping it cancels it, unless the worker has begun.
class AsyncDownload {
 public:
  // Snapshots the leaves on the caller's stream, and the host does not wait. The results must not be read before the
  // download has ended. Null, with nothing started, if the snapshot is over its bound or there is no memory for it.
  static std::shared_ptr<AsyncDownload> start(Lane& lane, const SourcePlan& source_plan, const Options& options,
                                              const Results& results);

  bool ends_by(Clock::time_point deadline) const { return outcome_.wait_until(deadline) == std::future_status::ready; }
  // Throws the error of a download that has ended, if it had one.
  void check(size_t& current_leaf) const;

 private:
  struct Outcome {
    std::exception_ptr error;
    size_t leaf = kNoLeaf;
  };

  std::promise<Outcome> promise_;
  const std::shared_future<Outcome> outcome_ = promise_.get_future();
};

}  // namespace ferry::core
