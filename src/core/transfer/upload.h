#pragma once

#include "core/memory/staging.h"
#include "core/transfer/results.h"

namespace ferry::core {

// Host tensors on their way to a device.
//
// Note [Whose pool]
// A block that was freed on the caller's stream may still be read by its queued compute:
//   caller's stream: [kernel reads A, queued]  free A
//   upload stream:                             allocate A again, copy into it, at once
// So whatever the upload stream writes comes from its own pool. The same race then runs the other way once the caller
// frees a result, and `land` prevents that by recording the caller's stream on each such block.
class Upload {
 public:
  // Queues the copies. The sources may be overwritten on return. The host waits for staging space and for large pinned
  // sources, and for compute only as Note [The host's lead] says. The results must not be used before `land`, and
  // `source_plan` must last until then.
  Upload(Lane& lane, const SourcePlan& source_plan, const Options& options, const Results& results);

  bool has_arrived() const { return arrived_.query(); }

  // Orders the caller's stream after the copies, and finishes the results on it. After an error it may be
  // called again, and goes on where it stopped.
  void land(const Results& results);

 private:
  bool try_callers_stream(const Results& results);
  void use_upload_stream(const Results& results);
  void send_group(const Group& group, Lease lease, const Results& results);
  Place make_result(const Item& item, const Results& results) const;

  Lane& lane_;
  const SourcePlan& source_plan_;
  bool packed_;
  bool deferred_;
  bool limits_lead_on_landing_;                // a prefetcher's thread does not know which stream will take the results
  size_t bytes_ = 0;                           // allocated on the upload stream
  c10::SmallVector<c10::Storage, 1> buffers_;  // one for each group; null if it is scattered already
  Event arrived_;                              // not recorded if the copy is on the caller's stream
};

}  // namespace ferry::core
