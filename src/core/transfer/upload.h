#pragma once

#include "core/memory/staging.h"
#include "core/transfer/results.h"

namespace ferry::core {

// Host tensors on their way to a device.
//
// Note [Whose pool]
// Device memory that was freed on the caller's stream may still be read by its queued compute:
//   caller's stream: [kernel reads A, queued]  free A
//   upload stream:                             allocate A again, copy into it, at once
// So whatever the upload stream writes comes from its own pool. The same race then runs the other way once the caller
// frees a result, and `land` prevents that by recording the caller's stream on each such allocation.
class Upload {
 public:
  // Queues the copies. The sources may be overwritten on return. The host waits for staging space and for large pinned
  // sources, and for compute only as Note [The host's lead] and Note [Queued copies of pinned memory] say. The results
  // must not be used before `land`, and `source_plan` must last until then.
  Upload(Lane& lane, const SourcePlan& source_plan, const Options& options, const Results& results);

  bool has_arrived() const { return arrived_.query(); }

  // Orders the caller's stream after the copies, and finishes the results on it. The host may wait here:
  // Note [The host's lead]. After an error it may be called again, and goes on where it stopped.
  void land(const Results& results);

 private:
  bool try_callers_stream(const Results& results);
  void use_upload_stream(const Options& options, const Results& results);
  void send_group(const Group& group, Lease lease, bool share_event, const Results& results);
  Place make_result(const Item& item, const Results& results) const;

  Lane& lane_;
  const SourcePlan& source_plan_;
  bool packed_;
  std::optional<c10::Stream> lead_limited_on_;  // the stream that was current at the start, if that call could wait
  size_t bytes_ = 0;                            // allocated on the upload stream
  c10::SmallVector<c10::Storage, 1> buffers_;   // one for each group; null if it is scattered already
  Event arrived_;                               // not recorded if the copy is on the caller's stream
};

}  // namespace ferry::core
