#pragma once

#include <ferry/detail/move.h>

#include <span>
#include <stdexcept>
#include <vector>

namespace ferry {

namespace detail {

// A copy of `batch` that owns its items: a vector for a view, a tuple for a std::tie, an IValue for a c10::List or
// Dict.
template <class Batch>
auto owned(const Batch& batch) {
  if constexpr (View<Batch>) {
    return std::vector<std::ranges::range_value_t<Batch>>(batch.begin(), batch.end());
  } else if constexpr (Tied<Batch>) {
    return std::apply([](const auto&... items) { return std::make_tuple(items...); }, batch);
  } else if constexpr (SharedContainer<Batch>) {
    return c10::IValue(batch);
  } else {
    return batch;
  }
}

template <class Batch>
using Owned = decltype(owned(std::declval<const Batch&>()));

}  // namespace detail

// Returns a copy of `batch` with every tensor on `device`: final on the host, or ordered on the caller's current
// stream. A download waits once, or more often if it is larger than staging. For an upload, see Options::non_blocking.
template <class Batch>
detail::Owned<Batch> to(const Batch& batch, c10::Device device, const Options& options = {}) {
  detail::MoveOf move(detail::owned(batch));
  move.start(detail::prepare(device, options), options, detail::Timing::Now);
  move.finish();
  return std::move(move.batch);
}

// Copies the tensors of `batch` into those at the same paths of `out`, which are on `device`, after the work that the
// caller's stream has queued. It waits as `to` does. A mismatch throws c10::ValueError before anything is written.
template <class Out, class Batch>
Out& to_out(Out& out, const Batch& batch, c10::Device device, const Options& options = {}) {
  auto source = detail::owned(batch);
  auto destination = detail::owned(out);  // the copy has the same tensors
  detail::fill([&](Parts& parts) { parts(source); }, [&](Parts& parts) { parts(destination); },
               detail::prepare(device, options), options);
  return out;
}

struct TimeoutError : std::runtime_error {
  TimeoutError() : std::runtime_error("The transfer did not finish in time.") {}
};

// A move that is under way. Only one thread at a time may use it. Dropping it unfinished is safe.
template <class Batch>
class Transfer {
 public:
  explicit Transfer(std::unique_ptr<detail::MoveOf<Batch>> move) : move_(std::move(move)) {}

  bool done() { return move_->is_done(); }

  // Returns the batch, final on the host or ordered on the caller's current stream. Only a download waits.
  Batch result() {
    move_->finish();
    return move_->batch;
  }

  // The same, but throws TimeoutError if the wait would take longer than `timeout`.
  Batch result(std::chrono::duration<double> timeout) {
    using Clock = std::chrono::steady_clock;
    const auto bounded = std::min<std::chrono::duration<double>>(timeout, std::chrono::years(10));
    if (!move_->wait_until(Clock::now() + std::chrono::duration_cast<Clock::duration>(bounded))) throw TimeoutError();
    return result();
  }

 private:
  std::unique_ptr<detail::MoveOf<Batch>> move_;
};

// Starts moving `batch` without waiting for the device. The result has the values that the sources have after the work
// that the caller has queued so far, so the sources may be overwritten on return.
template <class Batch>
Transfer<detail::Owned<Batch>> to_async(const Batch& batch, c10::Device device, const Options& options = {}) {
  auto move = std::make_unique<detail::MoveOf<detail::Owned<Batch>>>(detail::owned(batch));
  move->start(detail::prepare(device, options), options, detail::Timing::Later);
  return Transfer(std::move(move));
}

}  // namespace ferry
