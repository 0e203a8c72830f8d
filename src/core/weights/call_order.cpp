#include "core/weights/call_order.h"

#include <algorithm>
#include <numeric>

namespace ferry::core {
namespace {

constexpr size_t kLongestContext = 32;
constexpr size_t kRememberedCalls = 8192;

}  // namespace

CallOrder::CallOrder(size_t calls) : calls_(calls), history_(calls), forward_start_(calls) {
  std::iota(history_.begin(), history_.end(), 0);
}

void CallOrder::observe(size_t call) {
  const bool expected = history_[cursor_] == call;
  mispredicted_ |= !expected || cursor_ < calls_;
  history_.push_back(call);
  cursor_ = (expected ? cursor_ : best_match()) + 1;
  if (history_.size() >= calls_ + 2 * kRememberedCalls) forget_oldest();
}

void CallOrder::end_forward(bool whole) {
  if (whole && mispredicted_ && forward_start_ < history_.size()) cursor_ = forward_start_;
  forward_start_ = history_.size();
  mispredicted_ = false;
}

// The position where the longest run of calls ends that equals the most recent calls. The latest wins a tie.
size_t CallOrder::best_match() const {
  const size_t last = history_.size() - 1;
  size_t best = history_[last];
  size_t best_length = 0;
  for (size_t position = last; position-- > 0 && best_length < kLongestContext;) {
    const size_t reach = std::min(kLongestContext, position + 1);
    size_t length = 0;
    while (length < reach && history_[position - length] == history_[last - length]) ++length;
    if (length <= best_length) continue;
    best = position;
    best_length = length;
  }
  return best;
}

void CallOrder::forget_oldest() {
  const auto oldest = history_.begin() + static_cast<std::ptrdiff_t>(calls_);
  history_.erase(oldest, oldest + kRememberedCalls);
  const size_t first_kept = calls_ + kRememberedCalls;
  forward_start_ = std::max(forward_start_, first_kept) - kRememberedCalls;
  cursor_ = cursor_ >= first_kept ? cursor_ - kRememberedCalls : best_match() + 1;
}

}  // namespace ferry::core
