#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace ferry::core {

// Guesses which units are needed next, by following an earlier stretch of the history that looks like the present.
// Until there is a history, it expects them in the order of their numbers.
class CallOrder {
 public:
  explicit CallOrder(size_t units);

  void observe(size_t unit);
  // A whole forward has ended. If it held a surprise, the next is expected to be like it.
  void end_forward();
  // What has been observed since the last forward is no whole forward.
  void skip_forward();

  // The expected units, nearest first. Valid until the next call.
  std::span<const size_t> upcoming() const { return std::span(history_).subspan(cursor_); }

 private:
  size_t best_precedent() const;
  void forget_oldest();

  const size_t units_;
  std::vector<size_t> history_;  // starts with each unit once, so that every unit has a precedent
  size_t cursor_ = 0;
  size_t forward_start_;
  bool surprised_ = false;
};

}  // namespace ferry::core
