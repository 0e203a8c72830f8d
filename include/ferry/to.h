#pragma once

#include <ferry/detail/move.h>

#include <span>
#include <stdexcept>
#include <vector>

namespace ferry {

namespace detail {

// A span or an ArrayRef is moved into a vector, a std::tie into a tuple, and a c10::List or c10::Dict as an IValue.
template <class Batch>
auto owned(const Batch& batch) {
  if constexpr (kIsView<Batch>) {
    return std::vector<std::ranges::range_value_t<Batch>>(batch.begin(), batch.end());
  } else if constexpr (kHoldsReferences<Batch>) {
    return std::apply([](const auto&... items) { return std::make_tuple(items...); }, batch);
  } else if constexpr (requires { batch.elementType(); } || requires { batch.keyType(); }) {
    return c10::IValue(batch);
  } else {
    return batch;
  }
}

template <class Batch>
using Owned = decltype(owned(std::declval<const Batch&>()));

}  // namespace detail

// Returns a copy of `batch` with every tensor on `device`: final on the host, or ordered on the caller's current
// stream. A download waits, once for as much as fits in staging. For an upload, see Options::non_blocking.
template <class Batch>
detail::Owned<Batch> to(const Batch& batch, c10::Device device, const Options& options = {}) {
  detail::MoveOf move(detail::owned(batch));
  move.start(detail::prepare(device, options), options, detail::Timing::Now);
  move.finish();
  return std::move(move.batch);
}

struct TimeoutError : std::runtime_error {
  TimeoutError() : std::runtime_error("The transfer did not finish in time.") {}
};

// A move that is under way, for one thread at a time. Dropping it unfinished is safe.
template <class Batch>
class Transfer {
 public:
  explicit Transfer(std::unique_ptr<detail::MoveOf<Batch>> move) : move_(std::move(move)) {}

  bool done() { return move_->is_done(); }

  // The batch, final on the host or ordered on the caller's current stream. Only a download waits.
  Batch result() {
    move_->finish();
    return move_->batch;
  }

  // Throws TimeoutError if that would take longer than `timeout`.
  Batch result(std::chrono::duration<double> timeout) {
    using Clock = std::chrono::steady_clock;
    const auto bounded = std::min<std::chrono::duration<double>>(timeout, std::chrono::years(10));
    if (!move_->wait_until(Clock::now() + std::chrono::duration_cast<Clock::duration>(bounded))) throw TimeoutError();
    return result();
  }

 private:
  std::unique_ptr<detail::MoveOf<Batch>> move_;
};

// Starts moving `batch`, and the host does not wait for the device. What moves has the values of this moment, in stream
// order, whatever is done to the sources next.
template <class Batch>
Transfer<detail::Owned<Batch>> to_async(const Batch& batch, c10::Device device, const Options& options = {}) {
  auto move = std::make_unique<detail::MoveOf<detail::Owned<Batch>>>(detail::owned(batch));
  move->start(detail::prepare(device, options), options, detail::Timing::Later);
  return Transfer(std::move(move));
}

}  // namespace ferry
