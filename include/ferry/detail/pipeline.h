// The engine's side of `prefetch` and `Sink`, which both the C++ templates and the Python bindings call.
// Nothing in ferry::detail is part of the interface.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>

namespace ferry::core {
class StreamWaits;
}  // namespace ferry::core

namespace ferry::detail {

// A batch that a source has produced.
class PendingBatch {
 public:
  virtual ~PendingBatch() = default;
  // Starts the copy. Afterwards the source may reuse its buffers.
  virtual void start() = 0;
  // Makes the moved batch, final on the host or ordered on the caller's stream.
  virtual void finish() = 0;
};

// Returns the next batch, or null at the end.
using Source = std::function<std::unique_ptr<PendingBatch>()>;

// Thrown by a source for an error that must not wait behind the batches before it, such as Ctrl-C.
struct Interrupt : std::exception {
  explicit Interrupt(std::exception_ptr cause) : cause(std::move(cause)) {}

  std::exception_ptr cause;
};

// What a prefetcher's loop has received and waited for, over all epochs. The waits are in seconds.
struct PrefetchTotals {
  PrefetchTotals();
  // The host's and the device's together.
  double all_copy_waits() const;

  std::atomic<int64_t> batches{0};
  std::atomic<double> source_wait{0};
  std::atomic<double> copy_wait{0};  // the host's
  std::atomic<bool> has_hand_off{false};
  const std::shared_ptr<core::StreamWaits> on_device;
};

// One run through a source, with the copies of the next `depth` batches under way. Dropping the last pointer stops it.
class Epoch {
 public:
  // With `threaded`, the source is called, and finally destroyed, on a new thread that has the caller's modes and
  // streams. Otherwise `take` calls it, and `depth` may be 0. The batches that `previous` has kept come first; that
  // epoch must have been paused and joined.
  static std::shared_ptr<Epoch> start(Source source, c10::Device target, size_t depth, bool threaded,
                                      std::shared_ptr<PrefetchTotals> totals, Epoch* previous = nullptr);
  virtual ~Epoch() = default;

  // Waits for the next batch; null at the end. An error of the source is thrown in its place, and ends the epoch.
  virtual std::unique_ptr<PendingBatch> take() = 0;
  // Finishes a batch that `take` returned, and adds it to the totals.
  virtual void finish(PendingBatch& batch) = 0;
  // Drops the batches that were read ahead. The thread ends as soon as the source returns.
  virtual void stop() = 0;
  // As `stop`, but keeps those batches, and an error that follows them, for an epoch that continues this one.
  virtual void pause() = 0;
  // Waits until the thread has let go of the source, or until `deadline`. On that thread it returns at once.
  virtual void join(std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max()) = 0;
};

// Runs writes in order on a thread of its own. The error of a write is thrown by the next `put`, `flush` or `close`,
// and later writes still run. Dropping the last pointer closes it without waiting, and errors are then printed.
class Writer {
 public:
  // Gets the number of its `put`, counted from 0 among those that were accepted.
  using Write = std::function<void(size_t item)>;

  static std::shared_ptr<Writer> start(size_t depth);
  virtual ~Writer() = default;

  // Waits until fewer than `depth` writes are pending, then queues the one that `prepare` returns. `prepare` runs
  // without autograd, and the write under the caller's grad and inference modes. Nothing waits after `prepare` has
  // returned.
  virtual void put(c10::function_ref<Write()> prepare) = 0;
  // Call it after `put`. Once the process is exiting, nobody else would wait for the write.
  virtual void flush_if_exiting() = 0;
  // Waits for the writes accepted so far. Later ones do not count, or a busy producer would starve the caller.
  virtual void flush() = 0;
  // Accepts no more, and flushes.
  virtual void close() = 0;
  // Accepts no more, waits for the pending writes, and prints their error.
  virtual void close_and_report() = 0;
};

}  // namespace ferry::detail
