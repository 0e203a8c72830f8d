// Lends a block's weights to its backward.
//
// Note [Finding a node's block]
// A backward may enter a block anywhere: through its output, an auxiliary loss or a cache. But autograd numbers the
// nodes that a thread makes, so those of one call are a range of numbers. A callback runs before each node of any
// backward, looks its number up, and opens a loan for that call. The loan lasts until the thread comes to a node from
// outside the call, or the backward ends.
#pragma once

#include "core/weights/saved_casts.h"

namespace ferry::core {

class WeightStreamer;

// What the backward of one call needs.
struct CallRecord {
  std::weak_ptr<WeightStreamer> streamer;
  std::vector<size_t> units;
  std::optional<Rows> rows;
  std::weak_ptr<SavedCasts> casts;
  std::shared_ptr<CallRecord> outer;  // the call that this one was inside of
};

// Call it before using a weight's placeholder. If a hook of a backward does that, the loan for the last node ends, so
// that the hook can change the weight. The next node opens a new one.
void close_loans_between_nodes();

// While it lives, the nodes that this thread makes belong to `record`, which may be null.
class NodeScope {
 public:
  explicit NodeScope(std::shared_ptr<CallRecord> record);
  NodeScope(const NodeScope&) = delete;
  NodeScope& operator=(const NodeScope&) = delete;
  ~NodeScope();

  // That of this thread's innermost scope, or null.
  static const std::shared_ptr<CallRecord>& current();
  bool has_nodes() const;

 private:
  std::shared_ptr<CallRecord> outer_;
  uint64_t first_;
};

}  // namespace ferry::core
