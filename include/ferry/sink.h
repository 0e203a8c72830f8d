#pragma once

#include <ferry/detail/move.h>
#include <ferry/detail/pipeline.h>

namespace ferry {

// Downloads batches in the background and passes each to `write`, in order, on a thread of its own. An error in `write`
// is thrown by the next `put`, `flush` or `close`, and later writes still run. The destructor waits for all that was
// accepted, and prints an error that nobody has taken.
template <class Batch>
class Sink {
 public:
  explicit Sink(std::function<void(Batch)> write, size_t depth = 4, Options options = {})
      : write_(std::move(write)), options_(std::move(options)) {
    TORCH_CHECK_VALUE(depth > 0, "depth must be at least 1.");
    TORCH_CHECK_VALUE(write_ != nullptr, "A sink needs a function to write with.");
    detail::prepare(c10::kCPU, options_);
    writer_ = detail::Writer::start(depth);
  }
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;
  ~Sink() { writer_->close_and_report(); }

  // Snapshots the batch on the caller's stream, CPU tensors included. The host waits if `depth` are pending, and for
  // the download if the snapshots would take more than a small share of the device's free memory.
  void put(Batch batch) {
    writer_->put([&]() -> detail::Writer::Write {
      const auto move = std::make_shared<detail::MoveOf<Batch>>(std::move(batch));
      move->start(c10::kCPU, options_, detail::Timing::Saving);
      return [this, move](size_t item) {
        try {
          move->finish();
          write_(std::move(move->batch));
        } catch (c10::Error& error) {
          error.add_context(c10::str("in the write of item ", item));
          throw;
        }
      };
    });
    writer_->flush_if_exiting();
  }

  // Waits until all that was accepted is written.
  void flush() { writer_->flush(); }
  // Flushes, and accepts no more.
  void close() { writer_->close(); }

 private:
  std::function<void(Batch)> write_;
  Options options_;
  std::shared_ptr<detail::Writer> writer_;
};

}  // namespace ferry
