#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace ferry::core {

// Predicts the next calls, which are numbered from 0. It finds the point in the history of calls that looks most like
// the present, and expects what followed there. Until there is a history, it expects the calls in numerical order.
class CallOrder {
 public:
  explicit CallOrder(size_t calls);

  void observe(size_t call);
  // Marks the end of an outermost call. After a `whole` forward that was mispredicted, the next is expected to repeat
  // it.
  void end_forward(bool whole);

  // The expected calls, nearest first. Valid until the next call.
  std::span<const size_t> upcoming() const { return std::span(history_).subspan(cursor_); }

 private:
  size_t best_match() const;
  void forget_oldest();

  const size_t calls_;
  std::vector<size_t> history_;  // starts with each call once, so that every call has been seen before
  size_t cursor_ = 0;            // the point in `history_` that the prediction follows
  size_t forward_start_;
  bool mispredicted_ = false;
};

}  // namespace ferry::core
